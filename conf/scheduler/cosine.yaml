# Spans the run, step by step.
_target_: torch.optim.lr_scheduler.CosineAnnealingLR
_partial_: true
eta_min: 0.0
