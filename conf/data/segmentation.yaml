_target_: deepsup.recipes.segmentation.SegmentationData
root: null  # the data set's folder; null draws synthetic cases
images: null  # a folder or a pattern, from root; null looks for the usual names
labels: null
val_root: null  # a second such folder, for validation; null takes root's own split, or else a fold
test_root: null  # a third, for the test; null takes root's own split, or else none
fold: null  # from 0; null is the first of splits_final.json if there is one, and else the last
folds: null  # null is 5
group: null  # what keeps cases on one side: folder, case, a CSV column or a regular expression; null goes by sub-folders
patch_size: [64, 64]  # two sides for images, three for NIfTI volumes
num_classes: null  # background included; null counts them in the label files
class_names: null  # null takes them from dataset.json or labelmap.txt
label_values: null  # the number or the colour that the files hold for each class; null finds and prints them
ignore_index: null  # the label of unlabelled pixels, such as 255; null takes the data set's, if it implies one
in_channels: null  # how many bands of an image to read; null is 3 for grey and colour, else all
intensity_window: null  # the stored values that become 0 and 1, such as [-1000, 400] for CT
spacing: median  # the millimetres that volumes are resampled to; median is the training split's, and null leaves them
standardize: null  # bring each volume to mean 0 and deviation 1; null does, unless a window or a mean is stated
mean: null  # of each channel, subtracted last; null is a pretrained encoder's own, or else none
std: null
transform: null  # torchvision's or MONAI's, for every split and for prediction
augment: null  # the same, for training
flip_axes: []  # the axes along which a training patch may be mirrored
warp: 0.0  # how far a training patch may be turned (in radians), zoomed and sheared
cache: false  # keep every case in memory
verify: true  # read every file before training, to name a broken one
batch_size: 8
num_workers: 0
