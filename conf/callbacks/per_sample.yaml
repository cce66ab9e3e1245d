defaults:
  - default

per_sample:
  _target_: deepsup.PerSampleBackward
  norms: true
  max_norm: null
  mean_over: batch  # unclipped, the step is the batch's; sample scores each sample as a batch of its own
