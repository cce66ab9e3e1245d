"""From factories to what ``configure_optimizers`` returns."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler

from ..supervision._criterion import DeepSupervisionLoss, tied_parameters
from ..supervision._errors import describe
from ._packages import Trainer, is_overridden


def check_factories(optimizer: Any, scheduler: Any, scheduler_interval: str | None) -> None:
    for name, factory in (("optimizer", optimizer), ("scheduler", scheduler)):
        if factory is not None and not callable(factory):
            raise TypeError(
                f"{name} must be a factory, but is {describe(factory)}. "
                "Use functools.partial(cls, ...), or _partial_: true in a config."
            )
    if scheduler_interval not in (None, "step", "epoch"):
        raise ValueError(f"scheduler_interval must be 'step' or 'epoch', but is {scheduler_interval!r}.")


def make_optimizer(
    factory: Callable[..., Optimizer], groups: list[dict[str, Any]], module: nn.Module, criterion: DeepSupervisionLoss
) -> Optimizer:
    """An optimizer over ``groups``, and over whatever of the criterion they leave out."""
    groups = [{**group, "params": list(group["params"])} for group in groups]
    covered = {parameter for group in groups for parameter in group["params"]}
    left_out = [p for p in criterion.parameters() if p.requires_grad and p not in covered]
    tied = tied_parameters(module, criterion)
    groups.append({"params": [p for p in left_out if p in tied]})
    # Decay would pull learned loss weights towards a value that means nothing.
    groups.append({"params": [p for p in left_out if p not in tied], "weight_decay": 0.0})
    groups = [group for group in groups if group["params"]]
    plain = len(groups) == 1 and groups[0].keys() == {"params"}
    optimizer = factory(groups[0]["params"] if plain else groups)
    for group in optimizer.param_groups:
        if "lr_scale" in group:
            group["lr"] = group["lr"] * group["lr_scale"]
    return optimizer


def make_scheduler(
    factory: Callable[..., Any],
    interval: str | None,
    optimizer: Optimizer,
    trainer: Trainer,
    steps: float | None = None,
) -> dict[str, Any]:
    """Lightning's scheduler config. A schedule whose length is left open spans the run, step by step."""
    given = getattr(factory, "keywords", {})
    extra: dict[str, Any] = _open_lengths(factory, interval, trainer, steps)
    fills_run = bool(extra)
    if given.get("pct_start", 0) * extra.get("total_steps", 0) == 1:  # OneCycleLR would divide by a warm-up of 0 steps
        extra["pct_start"] = given["pct_start"] * 0.999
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


@dataclass
class Schedule:
    """The Trainer's config of a scheduler that ``make_scheduler`` made, and from what."""

    config: Any
    factory: Callable[..., Any]
    interval: str | None
    lengths: dict[str, int] | None = None  # as last laid out, for a scheduler that does not show its own

    def lay_over(self, trainer: Trainer, position: int, steps: float) -> None:
        """Make a schedule that spans the run end where the run now does: ``steps - position`` steps from here."""
        config, module = self.config, trainer.lightning_module
        old, optimizer = config.scheduler, config.scheduler.optimizer
        lengths = _open_lengths(self.factory, self.interval, trainer, steps)
        is_in_use = any(config is other for other in trainer.lr_scheduler_configs)  # SWA puts its own in
        if not (lengths and is_in_use and hasattr(old, "last_epoch")):
            return
        is_by_hand = not module.automatic_optimization or is_overridden(module, "lr_scheduler_step")
        known, self.lengths = lengths if trainer.global_step == 0 or is_by_hand else self.lengths or {}, lengths
        if is_by_hand or (config.interval, config.frequency) != ("step", 1):
            position = old.last_epoch
        is_as_long = all(getattr(old, name, known.get(name)) == length for name, length in lengths.items())
        if is_as_long and old.last_epoch == position:
            return
        for group in optimizer.param_groups:
            group["lr"] = group.pop("initial_lr", group["lr"])
        config.scheduler = make_scheduler(self.factory, self.interval, optimizer, trainer, steps)["scheduler"]
        fast_forward(config.scheduler, min(position, *lengths.values()))


def fast_forward(scheduler: Any, steps: int) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of stepping without the optimizer
        for _ in range(min(steps, getattr(scheduler, "total_steps", steps))):
            scheduler.step()


def _open_lengths(
    factory: Callable[..., Any], interval: str | None, trainer: Trainer, steps: float | None
) -> dict[str, int]:
    """The arguments for a schedule's length that the factory leaves open, set to that of the run."""
    parameters, unset = inspect.signature(factory).parameters, (None, inspect.Parameter.empty)
    names = [name for name in ("total_steps", "T_max") if name in parameters and parameters[name].default in unset]
    if not names or "epochs" in getattr(factory, "keywords", {}):
        return {}
    if interval != "epoch":
        return {names[0]: total_steps(trainer, f"The scheduler's {names[0]}", steps)}
    if trainer.max_epochs is None or trainer.max_epochs < 0:
        raise ValueError(f"The scheduler's {names[0]} needs the number of epochs. Set it, or the Trainer's max_epochs.")
    return {names[0]: trainer.max_epochs}


def total_steps(trainer: Trainer, needed_by: str, steps: float | None = None) -> int:
    steps = trainer.estimated_stepping_batches if steps is None else steps
    if not 0 <= steps < math.inf:
        raise ValueError(f"{needed_by} needs the length of the run, which is open. Set the Trainer's max_steps.")
    return max(int(steps), 1)
