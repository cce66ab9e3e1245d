# @package _global_
# A 2D U-Net, sized for the synthetic scenes on a CPU.
defaults:
  - override /data: segmentation
  - override /model: unet
  - override /criterion: segmentation
  - override /optimizer: adamw
  - override /scheduler: one_cycle

name: unet2d
monitor: val/dice

model:
  widths: [8, 16, 32, 64]

optimizer:
  lr: 0.01
  weight_decay: 0.05

trainer:
  max_epochs: 5
