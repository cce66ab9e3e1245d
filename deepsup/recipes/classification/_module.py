"""Scores classifiers by accuracy, and writes a picture's classes to a file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from deepsup import DeepSupervisionLoss, DeepSupervisionModule
from deepsup.recipes._files import IMAGE_SUFFIXES
from deepsup.recipes._metrics import beside
from deepsup.recipes._pictures import read_image
from deepsup.recipes.classification._data import MEAN, STD, as_input

_WRITTEN = 5  # classes


class ClassificationModule(DeepSupervisionModule):
    """Trains a classifier on ``ClassificationData``, whose ``class_names``, ``size``, ``mean`` and ``std`` it takes.

    Args:
        options: As for ``DeepSupervisionModule``.
    """

    input_suffixes: tuple[str, ...] = IMAGE_SUFFIXES

    def __init__(
        self,
        criterion: DeepSupervisionLoss,
        model: nn.Module | None = None,
        *,
        class_names: Sequence[str],
        size: int = 32,
        mean: Sequence[float] = MEAN,
        std: Sequence[float] = STD,
        **options: Any,
    ) -> None:
        super().__init__(criterion, model, **options)
        self.class_names, self._view = list(class_names), (size, list(mean), list(std))

    def configure_metrics(self, stage: str) -> Any:
        given, own = super().configure_metrics(stage), MulticlassAccuracy(len(self.class_names), average="micro")
        return beside(given, {"accuracy": own}, self, ClassificationModule) if given else {"accuracy": own}

    def predict_file(self, source: Path, destination: Path) -> Path:
        """Write a JSON list of the five likeliest classes, each with its ``class`` and ``probability``."""
        logits = self.predict_step({"image": as_input(read_image(source), *self._view)[None].to(self.device)})
        ranked = sorted(zip(logits[0].softmax(0).tolist(), self.class_names, strict=True), reverse=True)
        found = [{"class": name, "probability": round(probability, 4)} for probability, name in ranked[:_WRITTEN]]
        path = destination.with_name(destination.name + ".json")
        path.write_text(json.dumps(found, ensure_ascii=False) + "\n", encoding="utf-8")
        return path
