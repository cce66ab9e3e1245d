_target_: deepsup.recipes.detection.DetectionData
root: null  # a folder of images with COCO JSON; null draws synthetic scenes
labels: null  # the JSON file, from root; null looks for it
val_labels: null  # null is the data set's own split, or else a fold
test_labels: null  # null is the data set's own split, or else none
fold: null  # from 0, for validation where the data set states none; null is the last
folds: null  # null is 5
group: null  # what keeps cases on one side: folder, case, a CSV column or a regular expression; null goes by sub-folders
size: 112  # images are stretched to this; the default network makes it a 7×7 grid
crop: 0.2  # training cuts up to this share off the height and the width
flip: true  # training mirrors half of the images
batch_size: 16
num_workers: 0
verify: true  # read every image before training, to name a broken one
