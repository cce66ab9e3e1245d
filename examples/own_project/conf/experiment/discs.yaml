# @package _global_
defaults:
  - override /data: discs
  - override /model: disc_net
  - override /criterion: dice_ce

optimizer:
  lr: 0.03
module:
  metrics:
    iou:
      _target_: torchmetrics.classification.MulticlassJaccardIndex
      num_classes: 2
