"""Scores classifiers by accuracy, and writes an image's classes to a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torchmetrics import Metric

from deepsup import DeepSupervisionLoss
from deepsup.recipes._module import RecipeModule, write_json
from deepsup.recipes.classification._data import MEAN, STD, as_input
from deepsup.recipes.classification._metric import Accuracy

_WRITTEN = 5  # classes


class ClassificationModule(RecipeModule):
    """Trains a classifier on ``ClassificationData``, whose ``class_names``, ``size``, ``mean`` and ``std`` it takes.

    Args:
        options: As for ``DeepSupervisionModule``.
    """

    def __init__(
        self,
        criterion: DeepSupervisionLoss,
        model: nn.Module | None = None,
        *,
        class_names: Sequence[str],
        size: int = 32,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(criterion, model, **options)
        self.class_names, self._view = list(class_names), (size, list(mean or MEAN), list(std or STD))

    def _own_metrics(self, stage: str) -> dict[str, Metric]:
        return {"accuracy": Accuracy()}

    def _about_export(self) -> dict[str, Any]:
        size, mean, std = self._view
        preparation = {"resize": "crop", "size": size, "mean": mean, "std": std}
        return {"task": "classification", "names": self.class_names, "preparation": preparation}

    def predict_file(self, source: Path, destination: Path) -> Path:
        """Write a JSON list of the five likeliest classes, each with its ``class`` and ``probability``."""
        logits = self._predict_image(as_input(self._read_image(source), *self._view))
        ranked = sorted(zip(logits.softmax(0).tolist(), self.class_names, strict=True), reverse=True)
        found = [{"class": name, "probability": round(probability, 4)} for probability, name in ranked[:_WRITTEN]]
        return write_json(found, destination)
