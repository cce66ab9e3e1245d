"""Losses for dense heads, made to be called on many heads a step. All take ``mask=``."""

from deepsup.losses._balanced import BalancedBCE
from deepsup.losses._dice import DiceBCE, DiceCE
from deepsup.losses._heatmap import HeatmapMSE

__all__ = ["BalancedBCE", "DiceBCE", "DiceCE", "HeatmapMSE"]
