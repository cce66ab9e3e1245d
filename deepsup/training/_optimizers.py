"""From factories to what ``configure_optimizers`` returns."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from ..supervision._criterion import DeepSupervisionLoss
from ._packages import Trainer


def make_optimizer(
    factory: Callable[..., Optimizer], groups: list[dict[str, Any]], criterion: DeepSupervisionLoss
) -> Optimizer:
    """An optimizer over ``groups``, and over whatever of the criterion they leave out."""
    groups = [{**group, "params": list(group["params"])} for group in groups]
    covered = {parameter for group in groups for parameter in group["params"]}
    # Decay would pull learned loss weights towards a value that means nothing.
    groups.append(
        {
            "params": [p for p in criterion.parameters() if p.requires_grad and p not in covered],
            "weight_decay": 0.0,
        }
    )
    groups = [group for group in groups if group["params"]]
    plain = len(groups) == 1 and groups[0].keys() == {"params"}
    optimizer = factory(groups[0]["params"] if plain else groups)
    for group in optimizer.param_groups:
        if "lr_scale" in group:
            group["lr"] = group["lr"] * group["lr_scale"]
    return optimizer


def make_scheduler(
    factory: Callable[..., Any], interval: str | None, optimizer: Optimizer, trainer: Trainer
) -> dict[str, Any]:
    """Lightning's scheduler config. A schedule whose length is left open spans the run, step by step."""
    given = getattr(factory, "keywords", {})
    extra: dict[str, Any] = _open_lengths(factory, interval, trainer)
    fills_run = bool(extra)
    for name in ("base_lr", "max_lr"):  # these replace the groups' rates, so they take the groups' scales
        if isinstance(given.get(name), int | float):
            extra[name] = [given[name] * group.get("lr_scale", 1) for group in optimizer.param_groups]

    scheduler = factory(optimizer, **extra)
    if isinstance(scheduler, Mapping):
        return dict(scheduler)
    per_step = fills_run or isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
    config = {"scheduler": scheduler, "interval": interval or ("step" if per_step else "epoch")}
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        validates = trainer.enable_validation
        config["monitor"] = "val/loss" if validates else "train/loss"
        config["frequency"] = (validates and trainer.check_val_every_n_epoch) or 1
        config["strict"] = False  # a run may stop before its first validation
    return config


def stretch(config: Any, factory: Callable[..., Any], interval: str | None, trainer: Trainer) -> None:
    """After a resume, lay a schedule that spans the run over the run's present length."""
    old, optimizer = config.scheduler, config.scheduler.optimizer
    lengths = _open_lengths(factory, interval, trainer)
    if all(getattr(old, name, length) == length for name, length in lengths.items()):
        return
    for group in optimizer.param_groups:
        group["lr"] = group.pop("initial_lr")
    config.scheduler = make_scheduler(factory, interval, optimizer, trainer)["scheduler"]
    fast_forward(config.scheduler, min(old.last_epoch, *lengths.values()))


def fast_forward(scheduler: Any, steps: int) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of stepping without the optimizer
        for _ in range(steps):
            scheduler.step()


def _open_lengths(factory: Callable[..., Any], interval: str | None, trainer: Trainer) -> dict[str, int]:
    """The arguments for a schedule's length that the factory leaves open, set to that of the run."""
    parameters, unset = inspect.signature(factory).parameters, (None, inspect.Parameter.empty)
    names = [name for name in ("total_steps", "T_max") if name in parameters and parameters[name].default in unset]
    if not names or "epochs" in getattr(factory, "keywords", {}):
        return {}
    if interval != "epoch":
        return {names[0]: total_steps(trainer, f"The scheduler's {names[0]}")}
    if trainer.max_epochs is None or trainer.max_epochs < 0:
        raise ValueError(f"The scheduler's {names[0]} needs the number of epochs. Set it, or the Trainer's max_epochs.")
    return {names[0]: trainer.max_epochs}


def total_steps(trainer: Trainer, needed_by: str) -> int:
    steps = trainer.estimated_stepping_batches
    if not 0 <= steps < math.inf:
        raise ValueError(f"{needed_by} needs the length of the run, which is open. Set the Trainer's max_steps.")
    return max(int(steps), 1)
