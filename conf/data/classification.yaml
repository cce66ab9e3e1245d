_target_: deepsup.recipes.classification.ClassificationData
root: null  # class folders, under train/ or not, or pictures with a CSV file; null draws synthetic shapes
labels: null  # a CSV file or a folder of class folders, from root; null looks for it
val_labels: null  # null is val/, or else every fifth picture
test_labels: null  # null is test/, or else the validation split
size: 32  # the shorter side is brought to this, and the centre cut out
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
shift: 0.125  # training moves a picture by up to this share of its side
flip: true  # training mirrors half of the pictures
cache: false  # keep every picture in memory
verify: true  # read every picture before training, to name a broken one
batch_size: 64
num_workers: 0
