"""What torchmetrics can't know of the loss beside it: which label is void, and that the head holds logits."""

from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ..supervision._errors import Warn, listing


def ignore_too(metrics: MetricCollection, ignore_index: int) -> None:
    """Give the loss's ``ignore_index`` to each metric that takes one and has none."""
    for metric in _leaves(metrics):
        if getattr(metric, "ignore_index", ignore_index) is None:
            metric.ignore_index = ignore_index


def check_ignored(metrics: MetricCollection, target: Tensor, ignore_index: int, warn: Warn) -> None:
    counting = [type(m).__name__ for m in _leaves(metrics) if getattr(m, "ignore_index", None) != ignore_index]
    if counting and (target.float() == ignore_index).any():
        warn(
            f"The loss ignores the label {ignore_index}, but the metrics {listing(counting)} count it. Give the term a "
            "mask= too, or leave those pixels out in metric_inputs."
        )


def guess_at_logits(metrics: MetricCollection) -> bool:
    """Whether all are binary or multilabel metrics, which take a batch of logits within 0..1 for probabilities."""
    kinds = [type(metric) for metric in _leaves(metrics)]
    return all(
        k.__module__.startswith("torchmetrics.classification") and k.__name__.startswith(("Binary", "Multilabel"))
        for k in kinds
    )


def _leaves(metrics: MetricCollection) -> list[Metric]:
    members = [part for part in metrics.modules() if isinstance(part, Metric)]
    return [member for member in members if sum(isinstance(part, Metric) for part in member.modules()) == 1]
