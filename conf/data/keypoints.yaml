_target_: deepsup.recipes.keypoints.KeypointData
root: null  # a DeepLabCut, Lightning Pose or COCO folder; null draws synthetic scenes
labels: null  # the CSV or JSON file, from root; null looks for it
val_labels: null  # null is the data set's own split, or else a fold
test_labels: null  # null is the data set's own split, or else none
fold: null  # from 0, for validation where the data set states none; null is the last
folds: null  # null is 5
group: null  # what keeps cases on one side: folder, case, a CSV column or a regular expression; null goes by sub-folders
crop_to_box: false  # COCO only: cut each subject out by its box
size: 256  # the network's input; the finest heatmap is half of it
sigma: 3.0  # of a keypoint's Gaussian, in cells of the finest heatmap
degrees: 12.0  # the most that training turns an image,
zoom_jitter: 0.15  # scales it,
shift: 0.08  # moves it,
brightness: 0.25  # and dims or brightens it
batch_size: 4
num_workers: 0
verify: true  # read every image before training, to name a broken one
