defaults:
  - default

gradients:
  _target_: deepsup.GradientLogger
  every_n_steps: 50
  per_head: true
  at: null
