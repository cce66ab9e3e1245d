_target_: deepsup.DeepSupervisionLoss
loss_or_terms:
  _target_: torch.nn.CrossEntropyLoss
weights: halving
rescale: auto
main: null
side_share: null
side_weight: 1.0
