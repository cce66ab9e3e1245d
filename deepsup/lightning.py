"""The module and the callbacks on ``lightning.pytorch``, for a Trainer from that package."""

# To a type checker the mixins derive from pytorch_lightning, whose hooks clash with their twins here.
# mypy: disable-error-code="misc"

from typing import TYPE_CHECKING

from ._extras import require
from .training._module import ModuleMixin
from .training.callbacks._bookkeeping import BookkeepingMixin
from .training.callbacks._gradient_logger import GradientLoggerMixin
from .training.callbacks._images import SideOutputImagesMixin
from .training.callbacks._per_sample import PerSampleBackwardMixin
from .training.ranking._ranking import SampleRankingMixin

__all__ = ["DeepSupervisionModule", "GradientLogger", "PerSampleBackward", "SampleRanking", "SideOutputImages"]


if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    pl = require("lightning.pytorch", "lightning")


class _Bookkeeping(BookkeepingMixin, pl.Callback):
    pass


class DeepSupervisionModule(ModuleMixin, pl.LightningModule):
    __doc__ = ModuleMixin.__doc__
    _bookkeeping_class = _Bookkeeping


class GradientLogger(GradientLoggerMixin, pl.Callback):
    __doc__ = GradientLoggerMixin.__doc__


class PerSampleBackward(PerSampleBackwardMixin, pl.Callback):
    __doc__ = PerSampleBackwardMixin.__doc__


class SampleRanking(SampleRankingMixin, pl.Callback):
    __doc__ = SampleRankingMixin.__doc__


class SideOutputImages(SideOutputImagesMixin, pl.Callback):
    __doc__ = SideOutputImagesMixin.__doc__
