"""Deep supervision for PyTorch Lightning: any outputs, one loss, one backward."""

import importlib
from typing import TYPE_CHECKING, Any

from .checking._check import check
from .checking._report import Problem, Report
from .heads._side_heads import WithSideHeads
from .supervision._criterion import Breakdown, DeepSupervisionLoss
from .supervision._errors import SupervisionError
from .supervision._rescale import rescale
from .supervision._term import Term
from .supervision._tree import gather
from .supervision._weights import Anneal

if TYPE_CHECKING:
    from ._pytorch_lightning import DeepSupervisionModule, GradientLogger, PerSampleBackward, SideOutputImages

__all__ = [
    "Anneal",
    "Breakdown",
    "DeepSupervisionLoss",
    "DeepSupervisionModule",
    "GradientLogger",
    "PerSampleBackward",
    "Problem",
    "Report",
    "SideOutputImages",
    "SupervisionError",
    "Term",
    "WithSideHeads",
    "check",
    "gather",
    "rescale",
]


def __getattr__(name: str) -> Any:
    """Load Lightning only when one of the classes built on it is asked for."""
    if name in __all__:
        return getattr(importlib.import_module("deepsup._pytorch_lightning"), name)
    raise AttributeError(f"module 'deepsup' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
