"""Keypoints from heatmaps: a stacked hourglass, supervised at every scale of every stack."""

from deepsup.recipes.keypoints._data import KeypointData
from deepsup.recipes.keypoints._metric import KeypointError
from deepsup.recipes.keypoints._module import KeypointModule
from deepsup.recipes.keypoints._network import StackedHourglass
from deepsup.recipes.keypoints._tensorboard import KeypointImages

__all__ = ["KeypointData", "KeypointError", "KeypointImages", "KeypointModule", "StackedHourglass"]
