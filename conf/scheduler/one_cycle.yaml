# A warm-up, then a cosine. Spans the run, step by step.
_target_: torch.optim.lr_scheduler.OneCycleLR
_partial_: true
max_lr: ${optimizer.lr}
pct_start: 0.1
