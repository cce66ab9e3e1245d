defaults:
  - default

per_sample:
  _target_: deepsup.PerSampleBackward
  norms: true
  max_norm: null
