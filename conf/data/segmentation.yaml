_target_: deepsup.recipes.segmentation.SegmentationData
root: null  # holds images/ with labels/, or imagesTr/ with labelsTr/; null draws synthetic cases
val_root: null  # a second such folder, validated and tested whole; null takes every fifth case of root
patch_size: [64, 64]  # two sides for pictures, three for NIfTI volumes
num_classes: null  # background included; null counts them in the label files
ignore_index: null  # the label of unlabelled pixels, such as 255
flip_axes: []  # the axes along which a training patch may be mirrored
warp: 0.0  # how far a training patch may be turned (in radians), zoomed and sheared
cache: false  # keep every case in memory
batch_size: 8
num_workers: 0
