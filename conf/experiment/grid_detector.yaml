# @package _global_
# A 7×7 grid with an auxiliary head, sized for the synthetic scenes on a CPU.
defaults:
  - override /data: detection
  - override /model: grid_detector
  - override /module: detection
  - override /criterion: detection
  - override /optimizer: adamw
  - override /scheduler: step

name: grid_detector
monitor: val/map

optimizer:
  lr: 0.003
  weight_decay: 0.05

scheduler:
  milestones: [6, 7]
  gamma: 0.2

trainer:
  max_epochs: 8

callbacks:
  images: null  # a grid's channels are not an image
  boxes:
    _target_: deepsup.recipes.detection.BoxImages
    samples: 4
  per_sample:
    _target_: deepsup.PerSampleBackward
    norms: false
    max_norm: null
    mean_over: batch
