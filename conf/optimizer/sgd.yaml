_target_: torch.optim.SGD
_partial_: true
lr: 1.0e-2
momentum: 0.9
weight_decay: 1.0e-4
