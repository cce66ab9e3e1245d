"""MONAI's metrics as torchmetrics."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ...supervision._nested import map_tensors

_TAKE_MASKS = (
    *("DiceMetric", "MeanIoU", "GeneralizedDiceScore", "ConfusionMatrixMetric", "FBetaScore"),
    *("HausdorffDistanceMetric", "SurfaceDistanceMetric", "SurfaceDiceMetric", "AbsoluteVolumeDifferenceMetric"),
)
_TAKE_PROBABILITIES = ("ROCAUCMetric", "AveragePrecisionMetric", "CalibrationErrorMetric")


def is_monais(metric: object) -> bool:
    return "CumulativeIterationMetric" in _monai_classes(metric)


def _monai_classes(metric: object) -> set[str]:
    return {kind.__name__ for kind in type(metric).__mro__ if kind.__module__.startswith("monai.")}


class MonaiMetric(Metric):
    """One of MONAI's, with its samples' results as the state, so that ranks share them as they do torchmetrics'."""

    is_differentiable = False
    full_state_update = False
    first: list[Tensor]
    second: list[Tensor]

    def __init__(self, metric: Any) -> None:
        super().__init__()
        self.metric = metric
        for state in ("first", "second"):  # an area under a curve keeps predictions and labels
            self.add_state(state, [], dist_reduce_fx="cat")

    @property
    def takes_masks(self) -> bool:
        return not _monai_classes(self.metric).isdisjoint(_TAKE_MASKS)

    @property
    def takes_probabilities(self) -> bool:
        return not _monai_classes(self.metric).isdisjoint(_TAKE_PROBABILITIES)

    @property
    def takes_images(self) -> bool:
        return not _monai_classes(self.metric).isdisjoint(("SSIMMetric", "MultiScaleSSIMMetric"))

    @property
    def counts_true_negatives(self) -> bool:
        return "ConfusionMatrixMetric" in _monai_classes(self.metric)

    def update(self, head: Any, labels: Any) -> None:
        results = self.metric(*map_tensors(lambda tensor: tensor.as_subclass(Tensor), (head, labels)))
        self.metric.reset()
        parts = results if isinstance(results, list | tuple) else [results]
        for state, part in zip((self.first, self.second)[: len(parts)], parts, strict=True):
            state.append(torch.atleast_1d(part).as_subclass(Tensor).float().to(self.device))

    def compute(self) -> Any:
        states = [
            torch.cat(each) if isinstance(each, list) else each for each in (self.first, self.second) if len(each)
        ]
        self.metric.get_buffer = lambda: states[0] if len(states) == 1 else states  # its own would gather them again
        try:
            result = self.metric.aggregate()
        finally:
            del self.metric.get_buffer
        if not isinstance(result, list) or not hasattr(self.metric, "metric_name"):
            return self._number(result)
        results = {name: self._number(each) for name, each in zip(self.metric.metric_name, result, strict=True)}
        return results if len(results) > 1 else results.popitem()[1]

    def _number(self, result: Any) -> Any:
        value = result[0] if getattr(self.metric, "get_not_nans", False) else result
        return value if isinstance(value, dict) else torch.as_tensor(value)
