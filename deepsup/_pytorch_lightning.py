"""The module and the callbacks on ``pytorch_lightning``, which ``deepsup`` exports."""

import pytorch_lightning as pl

from .training._module import ModuleMixin
from .training.callbacks._bookkeeping import BookkeepingMixin
from .training.callbacks._gradient_logger import GradientLoggerMixin
from .training.callbacks._images import SideOutputImagesMixin
from .training.callbacks._per_sample import PerSampleBackwardMixin
from .training.ranking._ranking import SampleRankingMixin

__all__ = ["DeepSupervisionModule", "GradientLogger", "PerSampleBackward", "SampleRanking", "SideOutputImages"]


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
