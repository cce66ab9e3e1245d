# @package _global_
# HED from a pretrained ResNet-18. Give data.root=path/to/BSDS500; without it, synthetic scenes.
defaults:
  - override /data: edges
  - override /model: hed_resnet18
  - override /module: edges
  - override /criterion: hed
  - override /optimizer: adamw
  - override /scheduler: one_cycle

name: hed_bsds500
monitor: val/relaxed_f

data:
  batch_size: 8
  size: 161  # one over a multiple of the stride, which ResNet takes without padding
  zoom: [0.75, 1.33]
  scenes: 200

module:
  backbone_lr_scale: 0.2
  benchmark: [test]

optimizer:
  lr: 3.0e-3
  weight_decay: 0.05

scheduler:
  pct_start: 0.05

trainer:
  max_epochs: 96
  check_val_every_n_epoch: 16
