checkpoint:
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  dirpath: ${run_dir}/checkpoints
  filename: best
  monitor: ${monitor}
  mode: ${monitor_mode}
  enable_version_counter: false
# Apart from the one above, whose save_last would write only when the score improves.
last:
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  dirpath: ${run_dir}/checkpoints
  filename: last
  save_on_train_epoch_end: true
  every_n_train_steps: null  # in place of every epoch
  enable_version_counter: false
images:
  _target_: deepsup.SideOutputImages
  every_n_epochs: 1
  samples: 4
