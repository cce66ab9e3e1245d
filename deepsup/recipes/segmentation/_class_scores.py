"""Scores for each class by name. Their states are lists, as only a batch shows how many classes there are."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from deepsup._extras import require
from deepsup.recipes.segmentation._dice import classes_of, count_pixels


class _ByClass(Metric):
    is_differentiable = False
    full_state_update = False
    rows: list[Tensor]

    def __init__(self, names: Sequence[str], ignore_index: int | None, from_logits: bool | None) -> None:
        super().__init__()
        self.names, self.ignore_index, self.from_logits = names, ignore_index, from_logits
        self.add_state("rows", [], dist_reduce_fx="cat")

    def named(self, score: str, values: Tensor) -> dict[str, Tensor]:
        """Each class's score under its tag, without NaNs, and without the class that is ignored."""
        return {
            f"class_{score}/{self.names[number] if number < len(self.names) else number}": value
            for number, value in enumerate(values)
            if number != self.ignore_index and not value.isnan()
        }


class ClassScores(_ByClass):
    """IoU and Dice from the counts of a whole split. A class that is neither labelled nor predicted has none."""

    def update(self, logits: Tensor, labels: Tensor) -> None:
        try:
            self.rows.append(count_pixels(logits, labels, self.ignore_index, self.from_logits).sum(0, keepdim=True))
        except ValueError:  # ForegroundDice says why, unless the user has put a metric for other labels in its place
            self.rows.append(torch.full((1, 2, max(logits.shape[1], 2)), -1, device=logits.device))

    def compute(self) -> dict[str, Tensor]:
        if not len(self.rows) or (rows := dim_zero_cat(self.rows).cpu()).min() < 0:
            return {}
        overlap, sizes = rows.sum(0).double()
        iou = self.named("iou", overlap / (sizes - overlap))
        return {"miou": _mean(iou), **iou, **self.named("dice", 2 * overlap / sizes)}


class HD95(_ByClass):
    """MONAI's 95th percentile of the distances between outlines, for each foreground class, averaged over the cases.

    It is in the units of a ``MetaTensor``'s affine, or else in pixels. A class that is only labelled or only predicted
    in a case counts with the case's diagonal, so that to miss it is no gain.
    """

    def update(self, logits: Tensor, labels: Tensor) -> None:
        predicted, truth = (each.cpu() for each in classes_of(logits, labels, self.from_logits))
        if self.ignore_index is not None:
            predicted = predicted.masked_fill(truth == self.ignore_index, 0)
        dims = truth.ndim - 1
        affines = getattr(labels, "affine", torch.eye(4))
        spacings = affines.reshape(-1, *affines.shape[-2:])[:, :3, :dims].norm(dim=1).expand(len(truth), dims)
        for ours, theirs, spacing in zip(predicted, truth, spacings.tolist(), strict=True):
            classes = range(1, max(logits.shape[1], 2))
            distances = [math.nan, *(_distance(ours == number, theirs == number, spacing) for number in classes)]
            self.rows.append(torch.tensor([distances], device=logits.device))

    def compute(self) -> dict[str, Tensor]:
        distances = self.named("hd95", dim_zero_cat(self.rows).nanmean(0)) if len(self.rows) else {}
        return {"hd95": _mean(distances), **distances}


def _distance(predicted: Tensor, truth: Tensor, spacing: list[float]) -> float:
    if not (predicted.any() and truth.any()):
        diagonal = math.hypot(*(side * step for side, step in zip(truth.shape, spacing, strict=True)))
        return diagonal if predicted.any() or truth.any() else math.nan
    measure = require("monai.metrics", "recipes").compute_hausdorff_distance
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about an argument that MONAI passes to itself
        return float(measure(predicted[None, None], truth[None, None], True, percentile=95, spacing=spacing))


def _mean(scores: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(scores.values())).mean() if scores else torch.tensor(math.nan)
