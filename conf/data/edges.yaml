_target_: deepsup.recipes.edges.EdgeData
root: null  # BSDS500's folder, at any level of the archive; null draws synthetic scenes
download: false  # fetch the archive into root, unless it is there
fold: null  # from 0, for validation where the data set states none; null is the last
folds: null  # null is 5
group: null  # what keeps cases on one side: folder, case, a CSV column or a regular expression; null goes by sub-folders
batch_size: 8
num_workers: 0
verify: true  # read every image before training, to name a broken one
size: 64  # the side of a training crop, and of a scene
consensus: 0.3  # the share of annotators who must mark an edge; pixels that fewer marked are ignored
zoom: [1.0, 1.0]  # the range of a training photograph's random magnification
scenes: 512  # synthetic scenes an epoch
