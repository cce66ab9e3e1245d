# @package _global_
# A few batches of everything, with events and checkpoints.
trainer:
  max_epochs: 1
  max_steps: -1
  check_val_every_n_epoch: 1
  val_check_interval: null
  limit_train_batches: 2
  limit_val_batches: 2
  limit_test_batches: 2
  num_sanity_val_steps: 0
  log_every_n_steps: 1
