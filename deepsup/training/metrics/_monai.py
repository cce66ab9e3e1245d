"""MONAI's metrics as torchmetrics."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ...supervision._traits import Activation
from ._forms import as_masks, by_channel, holds_probabilities, is_whole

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
    """One of MONAI's, with its samples' results as the state, so that ranks share them as they do torchmetrics'.

    Attributes:
        activation: What the loss would put the head through, if the head is as the loss got it.
        is_prepared: The head comes from the user's ``metric_inputs``.
    """

    is_differentiable = False
    full_state_update = False
    first: list[Tensor]
    second: list[Tensor]

    def __init__(self, metric: Any) -> None:
        super().__init__()
        self.metric = metric
        self.activation: Activation | None = None
        self.is_prepared = False
        if not _monai_classes(metric).isdisjoint(_TAKE_MASKS):
            self.ignore_index: int | None = None
        for state in ("first", "second"):  # an area under a curve keeps predictions and labels
            self.add_state(state, [], dist_reduce_fx="cat")

    def update(self, head: Any, labels: Any) -> None:
        for inputs in self._inputs(head, labels):
            results = self.metric(*inputs)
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

    def _inputs(self, head: Any, labels: Any) -> list[tuple[Any, Any]]:
        """What is discrete already, or no pair of tensors, goes in as it is."""
        kinds = _monai_classes(self.metric)
        if not (isinstance(head, Tensor) and isinstance(labels, Tensor)) or (self.is_prepared and is_whole(head)):
            return [(head, labels)]
        head, labels = head.as_subclass(Tensor).float(), labels.as_subclass(Tensor)
        if not kinds.isdisjoint(_TAKE_PROBABILITIES) and head.ndim > 1:
            labels, _, is_exclusive = by_channel(head, labels, self.activation, None)
            if not holds_probabilities(head, self.activation):
                head = head.softmax(1) if is_exclusive else head.sigmoid()
            return [(head, labels.float())]
        if kinds.isdisjoint(_TAKE_MASKS):
            return [(head, labels)]
        predicted, truth, counted = as_masks(head, labels, self.activation, self.ignore_index)
        if "ConfusionMatrixMetric" not in kinds or counted.all():
            return [(predicted.float(), truth.float())]
        if counted.shape[1] > 1:
            raise ValueError("void labels that differ by channel would count as true negatives.")
        samples = zip(predicted.float(), truth.float(), counted[:, 0], strict=True)
        return [(ours[None, :, kept], theirs[None, :, kept]) for ours, theirs, kept in samples if kept.any()]
