"""What torchmetrics can't know of the loss beside it: which label is void, and that the head holds logits."""

from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric, MetricCollection

from ...supervision._errors import Warn, listing


def ignore_too(metrics: MetricCollection, ignore_index: int) -> None:
    """Give the loss's ``ignore_index`` to each metric that takes one and has none."""
    for metric in leaves_of(metrics):
        if getattr(metric, "ignore_index", ignore_index) is None:
            metric.ignore_index = ignore_index


def check_ignored(metrics: MetricCollection, target: Tensor, ignore_index: int, warn: Warn) -> None:
    counting = [type(m).__name__ for m in leaves_of(metrics) if getattr(m, "ignore_index", None) != ignore_index]
    if counting and (target.float() == ignore_index).any():
        warn(
            f"The loss ignores the label {ignore_index}, but the metrics {listing(counting)} may count it. Give them "
            f"ignore_index={ignore_index}, as an attribute if they drop it themselves, or drop it in metric_inputs."
        )


def guess_at_logits(metrics: nn.Module) -> bool:
    """Whether all are binary or multilabel metrics, which take a batch of logits within 0..1 for probabilities."""
    home, name = type(metrics).__module__, type(metrics).__name__
    if not isinstance(metrics, Metric) or (home.startswith("torchmetrics.wrappers") and "Transformer" not in name):
        return all(map(guess_at_logits, metrics.children()))
    return home.startswith("torchmetrics.classification") and name.startswith(("Binary", "Multilabel"))


def want_one_column(metrics: MetricCollection) -> bool:
    """Whether one of them, such as a correlation, refuses rows of several channels."""
    return any(
        getattr(metric, "num_outputs", None) == 1 and not isinstance(metric, MeanAbsoluteError | MeanSquaredError)
        for metric in leaves_of(metrics)
    )


def leaves_of(metrics: nn.Module) -> list[Metric]:
    """Those that get the labels as they are, so none inside a wrapper that transforms its inputs."""
    if "Transformer" in type(metrics).__name__:
        return []
    inner = [leaf for child in metrics.children() for leaf in leaves_of(child)]
    return inner or ([metrics] if isinstance(metrics, Metric) else [])
