"""The score of a segmentation, and the counts that it is made of."""

from typing import Any

import torch
from torch import Tensor

from deepsup.recipes._case_metric import CaseMetric


class ForegroundDice(CaseMetric):
    """Dice, 2|P ∩ T| / (|P| + |T|), averaged over a case's foreground classes and then over the cases.

    ``update`` takes logits ``(B, C, *S)`` and labels ``(B, *S)`` or ``(B, 1, *S)``; class 0 is the
    background, and a single channel is that of class 1. A class that is neither labelled nor predicted in a case
    doesn't count there, and nor does a case without any class that counts. A false alarm scores 0.

    Args:
        from_logits: Whether a single channel holds logits, or probabilities. With ``None``, it holds probabilities
            if all its values lie in 0..1.

    >>> logits = torch.tensor([[[[1.0, 0, 0, 0]], [[0, 1, 1, 1]]]])  # predicts 0, 1, 1, 1
    >>> ForegroundDice()(logits, torch.tensor([[[0, 0, 1, 1]]]))
    tensor(0.8000)
    """

    higher_is_better = True
    total: Tensor
    cases: Tensor

    def __init__(self, ignore_index: int | None = None, from_logits: bool | None = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_index, self._from_logits = ignore_index, from_logits
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("cases", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        for overlap, sizes in count_pixels(logits, labels, self.ignore_index, self._from_logits):
            dice = (2 * overlap / sizes)[1:].nanmean()
            self.total += dice.nan_to_num()
            self.cases += ~dice.isnan()
            self._note(dice.nan_to_num(), ~dice.isnan())

    def compute(self) -> Tensor:
        return self.total / self.cases


def holds_probabilities(channel: Tensor, from_logits: bool | None) -> bool:
    return bool(channel.min() >= 0 and channel.max() <= 1) if from_logits is None else not from_logits


def classes_of(logits: Tensor, labels: Tensor, from_logits: bool | None) -> tuple[Tensor, Tensor]:
    """Predicted and true classes, both plain tensors ``(B, *S)``."""
    logits, labels = logits.as_subclass(Tensor), labels.as_subclass(Tensor)
    if labels.ndim == logits.ndim:
        labels = labels.squeeze(1)
    if labels.shape != (len(logits), *logits.shape[2:]):
        raise ValueError(
            f"Logits {tuple(logits.shape)} need labels (B, *S) or (B, 1, *S), got {tuple(labels.shape)}. "
            "Enlarge a coarse head with deepsup.rescale."
        )
    if logits.shape[1] > 1:
        return logits.max(1).indices, labels.long()  # on a CPU, several times as fast as argmax
    return (logits[:, 0] > 0.5 * holds_probabilities(logits, from_logits)).long(), labels.long()


def count_pixels(logits: Tensor, labels: Tensor, ignore_index: int | None, from_logits: bool | None) -> Tensor:
    """``(B, 2, C)``: for each case and class, |P ∩ T| and |P| + |T|."""
    classes, counts = max(logits.shape[1], 2), []
    for predicted, truth in zip(*(each.flatten(1) for each in classes_of(logits, labels, from_logits)), strict=True):
        if ignore_index is not None:
            counted = truth != ignore_index
            predicted, truth = predicted[counted], truth[counted]
        if (strays := truth[(truth < 0) | (truth >= classes)]).numel():
            raise ValueError(
                f"Label {int(strays[0])} is not one of the {classes} classes that the logits have. "
                "Give the network more classes, or make it the ignore_index."
            )
        overlap = truth[truth == predicted].bincount(minlength=classes)
        counts.append(torch.stack([overlap, truth.bincount(minlength=classes) + predicted.bincount(minlength=classes)]))
    return torch.stack(counts) if counts else labels.new_zeros(0, 2, classes, dtype=torch.int64)
