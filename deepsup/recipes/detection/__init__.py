"""Detection on a grid: a YOLO-style network, scored image by image against ragged lists of boxes."""

from deepsup.recipes.detection._data import DetectionData
from deepsup.recipes.detection._loss import GridLoss
from deepsup.recipes.detection._metric import BoxMAP
from deepsup.recipes.detection._module import DetectionModule
from deepsup.recipes.detection._network import GridDetector
from deepsup.recipes.detection._tensorboard import BoxImages

__all__ = ["BoxImages", "BoxMAP", "DetectionData", "DetectionModule", "GridDetector", "GridLoss"]
