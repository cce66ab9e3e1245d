# A moving average of the weights. It is what gets validated, tested, and loaded from a checkpoint.
defaults:
  - default

ema:
  _target_: pytorch_lightning.callbacks.EMAWeightAveraging
  decay: 0.99  # spans about 1 / (1 - decay) steps, and fewer while it warms up
