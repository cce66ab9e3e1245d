# @package _global_
# A 3D U-Net, sized for the Decathlon's hippocampus task on a CPU.
defaults:
  - override /data: segmentation
  - override /model: unet
  - override /criterion: segmentation
  - override /optimizer: adamw
  - override /scheduler: one_cycle

name: unet3d
monitor: null  # the last checkpoint, so that validation chooses nothing and its score is fair

data:
  patch_size: [24, 40, 24]
  warp: 0.15
  cache: true
  batch_size: 2

# Most of a step's time goes on the finest level, so it is narrow and shallow.
model:
  widths: [8, 32, 64, 96]
  depths: [1, 2, 2, 1]

module:
  window: ${data.patch_size}

optimizer:
  lr: 0.01
  weight_decay: 0.05

trainer:
  max_epochs: 36
  check_val_every_n_epoch: 12
