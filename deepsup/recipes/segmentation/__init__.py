"""Semantic segmentation of images and volumes by a U-Net with a head on each level of its decoder."""

from deepsup.recipes.segmentation._data import SegmentationData
from deepsup.recipes.segmentation._dice import ForegroundDice
from deepsup.recipes.segmentation._module import SegmentationModule
from deepsup.recipes.segmentation._network import UNet

__all__ = ["ForegroundDice", "SegmentationData", "SegmentationModule", "UNet"]
