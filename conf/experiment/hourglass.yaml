# @package _global_
# Four stacks of five scales, sized for a hundred labelled frames on a CPU.
defaults:
  - override /data: keypoints
  - override /model: hourglass
  - override /module: keypoints
  - override /criterion: keypoints
  - override /optimizer: adamw
  - override /scheduler: one_cycle

name: hourglass
# A small project has no test split, and the best of many validation scores would flatter it.
monitor: null

optimizer:
  lr: 0.004
  weight_decay: 0.05

trainer:
  max_epochs: 150
  check_val_every_n_epoch: 25

callbacks:
  keypoints:
    _target_: deepsup.recipes.keypoints.KeypointImages
    samples: 4
