# @package _global_
# Stops at the operation that makes the first NaN in a backward pass.
trainer:
  detect_anomaly: true
