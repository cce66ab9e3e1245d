# Follows val/loss, or train/loss where there is no validation.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
_partial_: true
factor: 0.1
patience: 10
