_target_: deepsup.recipes.classification.ClassificationData
root: null  # class folders, under train/ or not, or images with a CSV file; null draws synthetic shapes
labels: null  # a CSV file or a folder of class folders, from root; null looks for it
val_labels: null  # null is val/, or the data set's own split, or else a fold
test_labels: null  # null is test/, or the data set's own split, or else none
fold: null  # from 0, for validation where the data set states none; null is the last
folds: null  # null is 5
group: null  # what keeps cases on one side: folder, case, a CSV column or a regular expression; null goes by sub-folders
size: 32  # the shorter side is brought to this, and the centre cut out
mean: null  # null is a pretrained timm network's own, or else ImageNet's
std: null
shift: 0.125  # training moves an image by up to this share of its side
flip: true  # training mirrors half of the images
cache: false  # keep every image in memory
verify: true  # read every image before training, to name a broken one
batch_size: 64
num_workers: 0
