"""Heads and labels as the losses take them, in the forms that other libraries' metrics take."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import MetricCollection

from ...supervision._traits import Activation
from ._labels import leaves_of


def for_torchmetrics(metrics: MetricCollection, head: Tensor, labels: Tensor, activation: Activation | None) -> Any:
    """Only forms that those metrics would refuse or misread are changed."""
    members = [(type(each).__module__.split(".")[:2], type(each).__name__) for each in leaves_of(metrics)]
    classifiers = [name for home, name in members if home == ["torchmetrics", "classification"]]
    if head.ndim < 2 or not head.is_floating_point():
        return head, labels
    if head.shape[1] > 1 and any(name.startswith("Multiclass") for name in classifiers):
        if labels.shape == (len(head), 1, *head.shape[2:]):
            labels = labels[:, 0]
        elif labels.shape == head.shape and activation == "softmax":
            labels = labels.float().argmax(1)
        return head, labels.long() if labels.ndim < head.ndim and is_whole(labels) else labels
    if head.shape[1] == 1 and labels.ndim < head.ndim and any(name.startswith("Binary") for name in classifiers):
        return head, labels.unsqueeze(1)
    if activation is not None and all(home == ["torchmetrics", "segmentation"] for home, _ in members):
        formats = {getattr(each, "input_format", None) for each in leaves_of(metrics)}
        if formats == {"one-hot"} and not is_whole(head):
            return tuple(each.long() for each in as_masks(head, labels, activation, None)[:2])
        if formats == {"index"} and activation == "softmax" and labels.numel() < head.numel():
            return head.argmax(1), labels.reshape_as(head[:, 0]).long()
    return head, labels


def as_masks(
    head: Tensor, labels: Tensor, activation: Activation | None, ignore_index: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Predicted and true masks ``(B, C, *S)``, both empty where the labels are void, and where they are not."""
    labels, counted, is_exclusive = by_channel(head, labels, activation, ignore_index)
    if is_exclusive:
        predicted = torch.zeros_like(head, dtype=torch.bool).scatter_(1, head.max(1, keepdim=True).indices, True)
    else:
        predicted = head > (0.5 if holds_probabilities(head, activation) else 0)
    return predicted & counted, (labels > 0.5) & counted, counted


def by_channel(
    head: Tensor, labels: Tensor, activation: Activation | None, ignore_index: int | None
) -> tuple[Tensor, Tensor, bool]:
    """Labels of the head's shape, which of them count, and whether the channels exclude each other."""
    labels = labels.unsqueeze(1) if labels.ndim < head.ndim else labels
    counted = torch.ones_like(labels, dtype=torch.bool) if ignore_index is None else labels != ignore_index
    if labels.shape[1] == 1 < head.shape[1]:
        if ((labels < 0) | (labels >= head.shape[1]))[counted].any():
            raise ValueError(f"a label is not one of the head's {head.shape[1]} classes.")
        classes = torch.arange(head.shape[1], device=head.device).view(-1, *[1] * (head.ndim - 2))
        return labels == classes, counted, True
    if activation is None and head.shape[1] > 1:
        raise ValueError("the loss doesn't show whether the head's channels go through a softmax or a sigmoid.")
    return labels, counted, activation == "softmax"


def holds_probabilities(head: Tensor, activation: Activation | None) -> bool:
    return activation is None and bool(head.min() >= 0 and head.max() <= 1)


def is_whole(values: Tensor) -> bool:
    return not values.is_floating_point() or torch.equal(values, values.round())
