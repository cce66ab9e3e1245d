_target_: torch.optim.lr_scheduler.MultiStepLR
_partial_: true
milestones: [3, 4]  # epochs
gamma: 0.1
