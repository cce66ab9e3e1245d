tensorboard:
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  save_dir: ${run_dir}
  name: ""
  version: ""
  default_hp_metric: false
