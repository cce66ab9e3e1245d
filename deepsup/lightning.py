"""The module and the callbacks on ``lightning.pytorch``, for a Trainer from that package."""

# To a type checker the mixins derive from pytorch_lightning, whose hooks clash with their twins here.
# mypy: disable-error-code="misc"

from typing import TYPE_CHECKING

from ._extras import require
from .training._gradient_logger import GradientLoggerMixin
from .training._images import SideOutputImagesMixin
from .training._keeper import KeeperMixin
from .training._module import ModuleMixin
from .training._per_sample import PerSampleBackwardMixin
from .training._ranking import SampleRankingMixin

__all__ = ["DeepSupervisionModule", "GradientLogger", "PerSampleBackward", "SampleRanking", "SideOutputImages"]


if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    pl = require("lightning.pytorch", "lightning")


class _Keeper(KeeperMixin, pl.Callback):
    pass


class DeepSupervisionModule(ModuleMixin, pl.LightningModule):
    __doc__ = ModuleMixin.__doc__
    _keeper_class = _Keeper


class GradientLogger(GradientLoggerMixin, pl.Callback):
    __doc__ = GradientLoggerMixin.__doc__


class PerSampleBackward(PerSampleBackwardMixin, pl.Callback):
    __doc__ = PerSampleBackwardMixin.__doc__


class SampleRanking(SampleRankingMixin, pl.Callback):
    __doc__ = SampleRankingMixin.__doc__


class SideOutputImages(SideOutputImagesMixin, pl.Callback):
    __doc__ = SideOutputImagesMixin.__doc__
