"""Scores grids as boxes, and writes those of an image to a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import resize

from deepsup import DeepSupervisionLoss
from deepsup.recipes._module import RecipeModule, write_json
from deepsup.recipes.detection._grid import Objects, find_objects
from deepsup.recipes.detection._metric import BoxMAP

_MIN_SCORE_FOR_MAP = 0.01  # mAP ranks detections, so doubtful ones can only add to it


class DetectionModule(RecipeModule):
    """Trains a grid network on ``DetectionData``, and scores it by mAP.

    Args:
        class_names: One for each class channel of the grid.
        size: The height and width that ``predict_file`` stretches an image to: the data's ``size``.
        min_score: Predictions and images leave out boxes below this score; mAP does not.
        options: As for ``DeepSupervisionModule``.
    """

    def __init__(
        self,
        criterion: DeepSupervisionLoss,
        model: nn.Module | None = None,
        *,
        class_names: Sequence[str],
        size: int = 112,
        min_score: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(criterion, model, **options)
        self.class_names = list(class_names)
        self.size = size
        self.min_score = min_score

    def _own_metrics(self, stage: str) -> dict[str, Metric]:
        return {"BoxMAP": BoxMAP()}

    def _about_export(self) -> dict[str, Any]:
        preparation = {"resize": "stretch", "size": self.size}
        return {"task": "detection", "names": self.class_names, "preparation": preparation, "min_score": self.min_score}

    def metric_inputs(self, head: Tensor, target: list[Objects], batch: Any) -> tuple[list[Objects], ...]:
        return [find_objects(grid, len(self.class_names), _MIN_SCORE_FOR_MAP) for grid in head], target

    def predict_file(self, source: Path, destination: Path) -> Path:
        """Write a JSON list of each object's ``category``, ``score`` and ``bbox``: x, y, width, height."""
        image = self._read_image(source)
        grid = self._predict_image(resize(image, [self.size, self.size]))
        found = find_objects(grid.cpu(), len(self.class_names), self.min_score)
        height, width = image.shape[-2:]
        boxes = box_convert(found["boxes"] * torch.tensor([width, height, width, height]), "xyxy", "xywh")
        objects = [
            {
                "category": self.class_names[label],
                "score": round(score, 3),
                "bbox": [round(v, 2) for v in box],
            }
            for label, score, box in zip(found["labels"], found["scores"].tolist(), boxes.tolist(), strict=True)
        ]
        return write_json(objects, destination)
