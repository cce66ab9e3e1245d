# @package _global_
# A sound network drives the loss of one batch towards 0.
test: false
trainer:
  overfit_batches: 1
  max_epochs: 100
  check_val_every_n_epoch: 25
  log_every_n_steps: 1
