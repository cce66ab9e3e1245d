"""What the callbacks need to know of the Trainer's set-up."""

from typing import Any

from torch import Tensor

from ._packages import Trainer, is_a


def is_sharded(trainer: Trainer) -> bool:
    return is_a(trainer.strategy, "ModelParallelStrategy", "FSDPStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy")


def logs_after(trainer: Any, step: int) -> bool:
    """Whether the batch that began at optimizer step ``step`` has taken one that the Trainer logs."""
    every, done = trainer.log_every_n_steps, trainer.global_step
    return bool(every and done // every > step // every)


def scaler_of(trainer: Trainer) -> Any:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def loss_scale(trainer: Trainer, loss: Tensor) -> Tensor:
    """The GradScaler's factor, or 1, without waiting for the device."""
    one, scaler = loss.new_ones(()), scaler_of(trainer)
    return one if scaler is None else scaler.scale(one)
