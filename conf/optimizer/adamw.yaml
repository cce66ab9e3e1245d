_target_: torch.optim.AdamW
_partial_: true
lr: 3.0e-3
weight_decay: 1.0e-4
