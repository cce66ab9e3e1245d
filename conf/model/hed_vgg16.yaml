# The network of the paper.
_target_: deepsup.recipes.edges.HED
backbone: torchvision/vgg16
pretrained: true
stages: null
top_down: 0
