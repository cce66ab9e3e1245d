defaults:
  - default

per_sample:
  _target_: deepsup.PerSampleBackward
  norms: true
  max_norm: null
  mean_over: sample  # or batch, which keeps the batch's divisor under class weights, ignored pixels and masks
