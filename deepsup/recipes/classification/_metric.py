"""The score of a classifier."""

import torch
from torch import Tensor

from deepsup.recipes._case_metric import CaseMetric


class Accuracy(CaseMetric):
    """The share of labels that have the highest of the ``(B, C)`` logits. They are numbers, or ``(B, C)`` too."""

    higher_is_better = True
    correct: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.ignore_index: int | None = None  # it is given the loss's
        self.add_state("correct", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        predicted = logits.argmax(1)
        labels = labels.float().argmax(1) if labels.shape == logits.shape else labels.reshape(predicted.shape)
        counted = (
            torch.ones_like(labels, dtype=torch.bool) if self.ignore_index is None else labels != self.ignore_index
        )
        correct, count = (each.reshape(len(labels), -1).sum(1) for each in (counted & (predicted == labels), counted))
        self.correct += correct.sum()
        self.count += count.sum()
        self._note(correct, count)

    def compute(self) -> Tensor:
        return self.correct / self.count
