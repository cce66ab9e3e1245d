"""``pytorch_lightning`` and ``lightning.pytorch`` are twins that don't mix. The mixins here serve both."""

from typing import TYPE_CHECKING, Any

from ..supervision._criterion import Breakdown, DeepSupervisionLoss

if TYPE_CHECKING:
    from pytorch_lightning import Callback as CallbackBase
    from pytorch_lightning import LightningModule as ModuleBase
    from pytorch_lightning import Trainer
else:
    CallbackBase = ModuleBase = object
    Trainer = Any

__all__ = ["CriterionCallback", "ModuleBase", "Trainer", "is_a", "package_of", "tensorboards"]

_OUR_MODULES = {"pytorch_lightning": "deepsup", "lightning": "deepsup.lightning"}


def is_a(value: object, *class_names: str) -> bool:
    """``isinstance`` by name, for Lightning's classes from either package."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def tensorboards(trainer: Trainer) -> list[Any]:
    """The TensorBoard writers of this rank: only rank 0 has any."""
    loggers: list[Any] = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if is_a(logger, "TensorBoardLogger")]


def package_of(value: object) -> str:
    packages = (cls.__module__.partition(".")[0] for cls in type(value).__mro__)
    return next(package for package in packages if package in _OUR_MODULES)


class CriterionCallback(CallbackBase):
    """A callback that sees each breakdown of the module's ``criterion`` while the Trainer runs."""

    def setup(self, trainer: Trainer, pl_module: ModuleBase, stage: str) -> None:
        mine, theirs = package_of(self), package_of(trainer)
        name = type(self).__name__
        if mine != theirs:
            raise TypeError(
                f"This {name} is built on {mine}, but the Trainer comes from {theirs}. "
                f"Use: from {_OUR_MODULES[theirs]} import {name}"
            )
        criterion = getattr(pl_module, "criterion", None)
        if not isinstance(criterion, DeepSupervisionLoss):
            raise TypeError(
                f"{name} needs a DeepSupervisionLoss as the module's `criterion`, as DeepSupervisionModule has."
            )
        self._trainer, self._module, self._criterion = trainer, pl_module, criterion
        if self._notify not in criterion._hooks.after:
            criterion._hooks.after.append(self._notify)

    def teardown(self, trainer: Trainer, pl_module: ModuleBase, stage: str) -> None:
        self._detach()

    def on_exception(self, trainer: Trainer, pl_module: ModuleBase, exception: BaseException) -> None:
        self._detach()

    def _notify(self, breakdown: Breakdown) -> None:
        if self in self._trainer.callbacks:  # type: ignore[attr-defined]  # Lightning's Tuner puts them aside
            self._on_breakdown(breakdown)

    def _on_breakdown(self, breakdown: Breakdown) -> None:
        raise NotImplementedError

    def _detach(self) -> None:
        if hasattr(self, "_criterion") and self._notify in self._criterion._hooks.after:
            self._criterion._hooks.after.remove(self._notify)
