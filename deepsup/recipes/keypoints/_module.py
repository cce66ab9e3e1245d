"""Scores heatmaps as points, and writes those of an image to a file."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from deepsup import DeepSupervisionLoss, DeepSupervisionModule
from deepsup.recipes._files import IMAGE_SUFFIXES
from deepsup.recipes._metrics import beside
from deepsup.recipes._pictures import read_image
from deepsup.recipes.keypoints._heatmaps import find_peaks
from deepsup.recipes.keypoints._metric import KeypointError
from deepsup.recipes.keypoints._window import Window


class KeypointModule(DeepSupervisionModule):
    """Trains a heatmap network on ``KeypointData``, and scores it in the original images' pixels.

    Args:
        keypoint_names: One for each heatmap.
        size: The side of the square that ``predict_file`` gives the network: the data's ``size``.
        pck_threshold: PCK's radius, as a share of the window's side.
        options: As for ``DeepSupervisionModule``.
    """

    input_suffixes: tuple[str, ...] = IMAGE_SUFFIXES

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

    def configure_metrics(self, stage: str) -> Any:
        given, own = super().configure_metrics(stage), KeypointError(self.pck_threshold)
        return beside(given, {"KeypointError": own}, self, KeypointModule) if given else own

    def metric_inputs(self, head: Tensor, target: Any, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        side = batch["side"][:, None, None]
        return find_peaks(head)[0] * side, batch["keypoints"] * side, batch["side"]

    def predict_file(self, source: Path, destination: Path) -> Path:
        """Write a CSV file with each keypoint's name, x and y in the image's pixels, and peak height."""
        image = read_image(source)
        window = Window.around(0, 0, image.shape[2], image.shape[1])
        heatmaps = self.predict_step({"image": window.cut(image, self.size)[None].to(self.device)})
        fractions, scores = find_peaks(heatmaps[0].cpu())
        points = window.to_image(fractions).tolist()
        path = destination.with_name(destination.name + ".csv")
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["keypoint", "x", "y", "score"])
            for name, (x, y), score in zip(self.keypoint_names, points, scores.tolist(), strict=True):
                writer.writerow([name, f"{x:.2f}", f"{y:.2f}", f"{score:.3f}"])
        return path
