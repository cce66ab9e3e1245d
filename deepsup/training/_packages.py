"""``pytorch_lightning`` and ``lightning.pytorch`` are twins that don't mix. The mixins here serve both."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytorch_lightning import Callback as CallbackBase
    from pytorch_lightning import LightningModule as ModuleBase
    from pytorch_lightning import Trainer
else:
    CallbackBase = ModuleBase = object
    Trainer = Any

__all__ = ["CallbackBase", "ModuleBase", "Trainer", "is_a", "is_overridden", "package_of", "require_same_package"]

_PACKAGES = {"pytorch_lightning": "pytorch_lightning", "lightning": "lightning.pytorch"}
_OUR_MODULES = {"pytorch_lightning": "deepsup", "lightning.pytorch": "deepsup.lightning"}


def is_a(value: object, *class_names: str) -> bool:
    """``isinstance`` by name, for Lightning's classes from either package."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def is_overridden(value: object, hook: str) -> bool:
    """Whether the class has this hook from anyone but Lightning."""
    return not getattr(type(value), hook).__module__.startswith(("pytorch_lightning.", "lightning."))


def package_of(value: object) -> str:
    """The Lightning package that this is built on, as it is imported."""
    roots = (cls.__module__.partition(".")[0] for cls in type(value).__mro__)
    return next(_PACKAGES[root] for root in roots if root in _PACKAGES)


def require_same_package(callback: object, trainer: Trainer) -> None:
    ours, theirs, name = package_of(callback), package_of(trainer), type(callback).__name__
    if ours != theirs:
        raise TypeError(
            f"This {name} is built on {ours}, but the Trainer comes from {theirs}. "
            f"Use: from {_OUR_MODULES[theirs]} import {name}"
        )
