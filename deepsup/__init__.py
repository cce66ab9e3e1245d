"""Deep supervision for PyTorch Lightning: any outputs, one loss, one backward."""

import importlib
from typing import TYPE_CHECKING, Any

from .checking._check import check
from .checking._report import Problem, Report
from .gradients.per_head._head_gradients import head_gradients
from .gradients.per_sample._sample_gradients import SampleGradients
from .heads.exits._early_exit import EarlyExit
from .heads.side_heads._list_taps import list_taps
from .heads.side_heads._side_heads import WithSideHeads
from .migration import _pickles as _pickles  # it registers the names that old pickles ask for
from .supervision._criterion import DeepSupervisionLoss
from .supervision._engine import Breakdown
from .supervision._errors import SupervisionError, SupervisionWarning
from .supervision._ranks import over_ranks
from .supervision._rescale import rescale
from .supervision._term import Term
from .supervision._tree import gather
from .supervision._weights import Anneal
from .supervision.deferred._head import Deferred

if TYPE_CHECKING:
    from ._pytorch_lightning import (
        DeepSupervisionModule,
        GradientLogger,
        PerSampleBackward,
        SampleRanking,
        SideOutputImages,
    )
    from .cli._restore import load
    from .training.ranking._ranking import RankedSample

__all__ = [
    "Anneal",
    "Breakdown",
    "DeepSupervisionLoss",
    "DeepSupervisionModule",
    "Deferred",
    "EarlyExit",
    "GradientLogger",
    "PerSampleBackward",
    "Problem",
    "RankedSample",
    "Report",
    "SampleGradients",
    "SampleRanking",
    "SideOutputImages",
    "SupervisionError",
    "SupervisionWarning",
    "Term",
    "WithSideHeads",
    "check",
    "gather",
    "head_gradients",
    "list_taps",
    "load",
    "over_ranks",
    "rescale",
]


def __getattr__(name: str) -> Any:
    """Load Lightning only when something built on it is asked for."""
    if name in __all__:
        homes = {"load": "deepsup.cli._restore", "RankedSample": "deepsup.training.ranking._ranking"}
        return getattr(importlib.import_module(homes.get(name, "deepsup._pytorch_lightning")), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module 'deepsup' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
