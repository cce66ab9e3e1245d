# @package _global_
# A small ResNet with three side heads, sized for the synthetic shapes on a CPU.
defaults:
  - override /data: classification
  - override /model: resnet_small
  - override /module: classification
  - override /criterion: classification
  - override /optimizer: adamw
  - override /scheduler: one_cycle

name: classifier
monitor: val/accuracy

optimizer:
  lr: 0.005
  weight_decay: 0.1

trainer:
  max_epochs: 5

callbacks:
  images: null  # class logits are not an image
