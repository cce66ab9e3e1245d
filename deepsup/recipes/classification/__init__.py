"""Image classification with side heads, which can become early exits."""

from deepsup.recipes.classification._data import ClassificationData
from deepsup.recipes.classification._module import ClassificationModule
from deepsup.recipes.classification._network import ResNet

__all__ = ["ClassificationData", "ClassificationModule", "ResNet"]
