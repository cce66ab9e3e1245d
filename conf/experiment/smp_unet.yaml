# @package _global_
# The U-Net of segmentation_models_pytorch, with a pretrained ResNet-18 and two side heads.
defaults:
  - override /data: segmentation
  - override /model: smp_unet
  - override /criterion: segmentation
  - override /optimizer: adamw
  - override /scheduler: one_cycle

name: smp_unet
monitor: val/miou

data:
  patch_size: [128, 128]

criterion:
  main: main

module:
  size_divisor: 32

optimizer:
  lr: 0.001
  weight_decay: 0.05

trainer:
  max_epochs: 20
