_target_: deepsup.DeepSupervisionLoss
loss_or_terms:
  _target_: deepsup.losses.BalancedBCE
  ignore_index: 2  # pixels that too few annotators marked
main: fuse
side_share: null
side_weight: 1.0
