_target_: deepsup.DeepSupervisionLoss
loss_or_terms:
  _target_: torch.nn.MSELoss
weights: halving
rescale: area
main: null
side_share: null
side_weight: 1.0
