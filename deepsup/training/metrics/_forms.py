"""A head and its labels in the form that one metric takes. It goes by what the loss takes, and not by the values."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric

from ._inputs import MetricInputs
from ._monai import MonaiMetric

_TAKE_LOGITS = ("MulticlassStatScores", "MulticlassConfusionMatrix")  # an argmax needs no softmax before it


def updates_for(metric: Metric, inputs: MetricInputs) -> Iterator[tuple[Any, ...]]:
    """The arguments of each call of the metric's ``update``: none if no pixel counts."""
    receivers = _receivers(metric)
    _refuse_hidden_void(receivers, inputs)
    if isinstance(metric, MonaiMetric) and metric.takes_masks:
        yield from _for_monai(metric, inputs.plain())
    elif receivers and all(_owner(each, "segmentation") for each in receivers):
        yield from _for_segmentation(receivers, inputs.plain())
    elif any(map(_takes_images, receivers)):
        if _without_void(receivers, inputs).mask is not None:
            raise ValueError("it needs whole images, so it can't leave out the pixels that are masked or ignored.")
        yield inputs.head, inputs.target
    elif (counted := _without_void(receivers, inputs).counted_pixels(flat=_want_one_column(receivers))) is not None:
        yield _as_classified(metric, receivers, counted)


def tell_void(metric: Metric, ignore_index: int) -> None:
    """Give the loss's ``ignore_index`` to a metric that takes one and has none."""
    for each in _receivers(metric):
        if getattr(each, "ignore_index", ignore_index) is None:
            each.ignore_index = ignore_index


def _receivers(metric: nn.Module) -> list[Metric]:
    """The metrics that get the inputs as they are: itself, or those inside torchmetrics' wrappers."""
    if "Transformer" in type(metric).__name__:
        return []
    is_wrapper = type(metric).__module__.startswith(("torchmetrics.wrappers", "torchmetrics.metric"))
    if isinstance(metric, Metric) and not is_wrapper:
        return [metric]
    return [each for child in metric.children() for each in _receivers(child)]


def _owner(metric: Metric, package: str) -> str:
    """The class whose ``update`` the metric has, if that is in this package of torchmetrics."""
    update = type(metric).update
    return update.__qualname__.partition(".")[0] if update.__module__.startswith(f"torchmetrics.{package}") else ""


def _takes_images(metric: Metric) -> bool:
    """Whether it compares neighbourhoods, as SSIM does."""
    if isinstance(metric, MonaiMetric):
        return metric.takes_images
    return _owner(metric, "image") not in ("", "PeakSignalNoiseRatio")


def _without_void(receivers: list[Metric], inputs: MetricInputs) -> MetricInputs:
    """Void labels join the mask, unless the metric leaves them out by itself, or may be written to."""
    is_told = bool(receivers) and all(getattr(each, "ignore_index", None) == inputs.ignore_index for each in receivers)
    is_users_own = inputs.is_stated and not any(_owner(each, "") or isinstance(each, MonaiMetric) for each in receivers)
    if is_told or is_users_own or (counted := inputs.labelled(inputs.ignore_index)) is None:
        return inputs
    return inputs.masked(counted)


def _refuse_hidden_void(receivers: list[Metric], inputs: MetricInputs) -> None:
    void = inputs.hidden_ignore_index
    if any(getattr(each, "ignore_index", None) != void for each in receivers) and inputs.labelled(void) is not None:
        raise ValueError(
            f"a part of the loss has ignore_index={void}, and the labels hold that value. If those pixels are void, "
            f"give the loss itself the attribute ignore_index = {void}."
        )


def _want_one_column(receivers: list[Metric]) -> bool:
    """Whether one of them, such as a correlation, refuses rows of several channels."""
    others = [each for each in receivers if not isinstance(each, MeanAbsoluteError | MeanSquaredError)]
    return any(getattr(each, "num_outputs", None) == 1 for each in others)


def _as_classified(metric: Metric, receivers: list[Metric], inputs: MetricInputs) -> tuple[Tensor, Tensor]:
    """Classification metrics take logits for probabilities in a batch that lies in 0..1, so they get the latter."""
    head, labels = inputs.head, inputs.target
    if isinstance(metric, MonaiMetric) and metric.takes_probabilities and head.ndim > 1:
        labels, is_exclusive = _by_channel(inputs.plain())
        is_logits = is_exclusive and inputs.form in (None, "softmax") and not inputs.is_changed
        return head.softmax(1) if is_logits else _probabilities(inputs), labels.float()
    if receivers and all(_owner(each, "text") == "Perplexity" for each in receivers) and not inputs.is_changed:
        return head.movedim(1, -1).reshape(1, -1, head.shape[1]), labels.reshape(1, -1)
    owners = [_owner(each, "classification") for each in receivers]
    if not (any(owners) and head.is_floating_point()):
        return head.contiguous(), labels.contiguous()  # some take a view of them
    if all(owner.startswith("Multiclass") for owner in owners) and head.ndim > 1 and head.shape[1] > 1:
        if labels.shape == (len(head), 1, *head.shape[2:]):
            labels = labels[:, 0]
        elif labels.shape == head.shape and inputs.form == "softmax":
            labels = labels.float().argmax(1)
        if inputs.form == "softmax" and not inputs.is_changed and not set(owners) <= set(_TAKE_LOGITS):
            head = head.softmax(1)
        return head, _as_integers(labels)
    if all(owner.startswith(("Binary", "Multilabel")) for owner in owners):
        labels = labels.unsqueeze(1) if labels.ndim < head.ndim and head.shape[1] == 1 else labels
        return head if inputs.is_changed else _probabilities(inputs), _as_integers(labels)
    return head, labels


def _probabilities(inputs: MetricInputs) -> Tensor:
    head: Tensor = inputs.head
    if not inputs.is_changed and inputs.form != "values":
        if inputs.form is None:
            raise ValueError(
                "it takes probabilities, and the loss doesn't show whether the head holds those or logits."
            )
        return head.sigmoid() if inputs.form == "sigmoid" else head.softmax(1)
    if ((head < 0) | (head > 1)).any():
        raise ValueError("it takes probabilities, and the head has values outside 0..1.")
    return head


def _for_segmentation(receivers: list[Any], inputs: MetricInputs) -> Iterator[tuple[Tensor, Tensor]]:
    """Masks by channel, whatever format the metrics were made for: class numbers could not leave a pixel out."""
    formats, classes = [each.input_format for each in receivers], receivers[0].num_classes
    is_numbered = formats[0] == "index" or inputs.head.ndim < inputs.target.ndim
    if inputs.is_changed and is_numbered and not inputs.head.is_floating_point():
        inputs = _one_hot(inputs, classes)
    for each in receivers:
        each.input_format = "one-hot"
    predicted, truth, _ = _as_masks(inputs, classes)
    yield predicted.long(), truth.long()
    for each, own in zip(receivers, formats, strict=True):
        each.input_format = own


def _for_monai(metric: MonaiMetric, inputs: MetricInputs) -> Iterator[tuple[Tensor, Tensor]]:
    classes = getattr(metric.metric, "num_classes", None)
    if inputs.is_changed and _is_whole(inputs.head):  # metric_inputs has made it discrete
        if inputs.labelled(inputs.ignore_index) is None:
            yield inputs.head, inputs.target
            return
        if classes is not None and inputs.head.shape[1] == 1:
            inputs = _one_hot(inputs, classes)
    predicted, truth, counted = _as_masks(inputs, classes)
    if not metric.counts_true_negatives or counted.all():
        yield predicted.float(), truth.float()
        return
    if counted.shape[1] > 1:
        raise ValueError("void labels that differ by channel would count as true negatives.")
    for ours, theirs, kept in zip(predicted.float(), truth.float(), counted[:, 0], strict=True):
        if kept.any():
            yield ours[None, :, kept], theirs[None, :, kept]


def _one_hot(inputs: MetricInputs, classes: int) -> MetricInputs:
    """The inputs with the class numbers that ``metric_inputs`` has predicted as channels."""
    return inputs._replace(head=F.one_hot(inputs.head.squeeze(1).long(), classes).movedim(-1, 1))


def _as_masks(inputs: MetricInputs, classes: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Predicted and true masks ``(B, C, *S)``, both blank wherever nothing counts, and where something does.

    For a metric of two ``classes``, a single channel is the second.
    """
    head, labelled = inputs.head, inputs.labelled(inputs.ignore_index)
    counted = (inputs if labelled is None else inputs.masked(labelled)).counted()
    labels, is_exclusive = _by_channel(inputs, counted)
    if is_exclusive and not (inputs.is_changed and _is_whole(head)):
        predicted = torch.zeros_like(head, dtype=torch.bool).scatter_(1, head.max(1, keepdim=True).indices, True)
    else:
        predicted = _probabilities(inputs) > 0.5
    truth = labels > 0.5
    if head.shape[1] == 1 and classes == 2:
        predicted, truth = (torch.cat([~each, each], 1) for each in (predicted, truth))
    return predicted & counted, truth & counted, counted


def _by_channel(inputs: MetricInputs, counted: Tensor | None = None) -> tuple[Tensor, bool]:
    """Labels of the head's shape, and whether the channels exclude each other."""
    head, labels = inputs.head, inputs.target
    labels = labels.unsqueeze(1) if labels.ndim < head.ndim else labels
    if not labels.shape[1] == 1 < head.shape[1]:
        return labels, inputs.form == "softmax"
    is_odd = (labels < 0) | (labels >= head.shape[1])
    if (is_odd if counted is None else is_odd & counted).any():
        raise ValueError(f"a label is not one of the head's {head.shape[1]} classes.")
    return labels == torch.arange(head.shape[1], device=head.device).view(-1, *[1] * (head.ndim - 2)), True


def _as_integers(labels: Tensor) -> Tensor:
    return labels.long() if labels.is_floating_point() and _is_whole(labels) else labels


def _is_whole(values: Tensor) -> bool:
    return not values.is_floating_point() or torch.equal(values, values.round())
