"""Scores heatmaps as points, and writes those of an image to a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from deepsup import DeepSupervisionLoss
from deepsup._spreadsheet import write_csv
from deepsup.recipes._module import RecipeModule
from deepsup.recipes.keypoints._heatmaps import find_peaks
from deepsup.recipes.keypoints._metric import KeypointError
from deepsup.recipes.keypoints._window import Window


class KeypointModule(RecipeModule):
    """Trains a heatmap network on ``KeypointData``, and scores it in the original images' pixels.

    Args:
        keypoint_names: One for each heatmap.
        size: The side of the square that ``predict_file`` gives the network: the data's ``size``.
        pck_threshold: PCK's radius, as a share of the window's side.
        options: As for ``DeepSupervisionModule``.
    """

    def __init__(
        self,
        criterion: DeepSupervisionLoss,
        model: nn.Module | None = None,
        *,
        keypoint_names: Sequence[str],
        size: int = 256,
        pck_threshold: float = 0.05,
        **options: Any,
    ) -> None:
        options["metrics_at"] = options.get("metrics_at") or "head"  # peaks are scored in the image's own pixels
        super().__init__(criterion, model, **options)
        self.keypoint_names = list(keypoint_names)
        self.size = size
        self.pck_threshold = pck_threshold

    def _own_metrics(self, stage: str) -> dict[str, Metric]:
        return {"KeypointError": KeypointError(self.pck_threshold)}

    def _about_export(self) -> dict[str, Any]:
        return {"task": "keypoints", "names": self.keypoint_names, "preparation": {"resize": "pad", "size": self.size}}

    def metric_inputs(self, head: Tensor, target: Any, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        side = batch["side"][:, None, None]
        return find_peaks(head)[0] * side, batch["keypoints"] * side, batch["side"]

    def predict_file(self, source: Path, destination: Path) -> Path:
        """Write a CSV file with each keypoint's name, x and y in the image's pixels, and peak height."""
        image = self._read_image(source)
        window = Window.around(0, 0, image.shape[2], image.shape[1])
        fractions, scores = find_peaks(self._predict_image(window.cut(image, self.size)).cpu())
        points = window.to_image(fractions).tolist()
        path = destination.with_name(destination.name + ".csv")
        found = zip(self.keypoint_names, points, scores.tolist(), strict=True)
        rows = ([name, round(x, 2), round(y, 2), round(score, 3)] for name, (x, y), score in found)
        write_csv(path, ["keypoint", "x", "y", "score"], rows)
        return path
