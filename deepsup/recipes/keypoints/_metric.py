"""How far predicted keypoints lie from the labelled ones."""

from typing import Any

import torch
from torch import Tensor

from deepsup.recipes._case_metric import CaseMetric


class KeypointError(CaseMetric):
    """``pixel_error``, the mean distance, and ``pck``, the share within ``threshold`` × a reference length.

    ``update(predicted, labelled, lengths)`` takes ``(B, K, 2)`` points, NaN where unlabelled, and the
    ``(B,)`` reference lengths, all in pixels. Every labelled keypoint counts once. ``kwargs`` go to
    torchmetrics' ``Metric``.

    >>> metric = KeypointError(threshold=0.05)
    >>> labelled = torch.tensor([[[3.0, 4.0], [0.0, 11.0], [torch.nan, torch.nan]]])
    >>> metric(torch.zeros(1, 3, 2), labelled, torch.tensor([200.0]))
    {'pixel_error': tensor(8.), 'pck': tensor(0.5000)}
    """

    _score = "pixel_error"
    distance: Tensor
    correct: Tensor
    count: Tensor

    def __init__(self, threshold: float = 0.05, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.threshold = threshold
        self.add_state("distance", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("correct", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, labelled: Tensor, lengths: Tensor) -> None:
        if predicted.ndim != 3 or predicted.shape != labelled.shape or lengths.shape != labelled.shape[:1]:
            raise ValueError(
                "Expected (B, K, 2) predictions, (B, K, 2) labels and (B,) lengths, but got "
                f"{tuple(predicted.shape)}, {tuple(labelled.shape)} and {tuple(lengths.shape)}."
            )
        known = labelled.isfinite().all(-1)
        distances = (predicted.float() - labelled).norm(dim=-1)
        self.distance += distances.where(known, 0).sum()
        self.correct += (distances <= self.threshold * lengths[:, None]).sum()
        self.count += known.sum()
        self._note(distances.where(known, 0).sum(1), known.sum(1))

    def compute(self) -> dict[str, Tensor]:
        return {"pixel_error": self.distance / self.count, "pck": self.correct / self.count}
