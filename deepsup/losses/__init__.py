"""Losses for dense heads, made to be called on many heads a step. All take ``mask=``."""

from . import _cross_entropy as _cross_entropy  # it signs up with the criterion
from ._balanced import BalancedBCE
from ._dice import DiceBCE, DiceCE
from ._distill import Distill
from ._external import ExternalLoss
from ._heatmap import HeatmapMSE
from ._precomputed import Precomputed

__all__ = ["BalancedBCE", "DiceBCE", "DiceCE", "Distill", "ExternalLoss", "HeatmapMSE", "Precomputed"]
