_target_: deepsup.DeepSupervisionLoss
loss_or_terms:
  - _target_: deepsup.Term
    loss:
      _target_: torch.nn.CrossEntropyLoss
  - _target_: deepsup.Term
    loss:
      _target_: deepsup.losses.Distill
      temperature: 3.0
    teacher: main
    name: distill
main: main
side_share: null
side_weight: 1.0
