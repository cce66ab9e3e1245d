defaults:
  - default

early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: ${monitor}
  mode: ${monitor_mode}
  patience: 10  # validations without a better score
  min_delta: 0.0
  check_on_train_epoch_end: false
