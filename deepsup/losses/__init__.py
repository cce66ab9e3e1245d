"""Losses for dense heads, made to be called on many heads a step. All take ``mask=``."""

from ._balanced import BalancedBCE
from ._dice import DiceBCE, DiceCE
from ._external import ExternalLoss
from ._heatmap import HeatmapMSE

__all__ = ["BalancedBCE", "DiceBCE", "DiceCE", "ExternalLoss", "HeatmapMSE"]
