"""The score of a segmentation."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


class ForegroundDice(Metric):
    """Dice, 2|P ∩ T| / (|P| + |T|), averaged over a case's foreground classes and then over the cases.

    ``update`` takes logits ``(B, C, *S)`` and labels ``(B, *S)`` or ``(B, 1, *S)``; class 0 is the
    background. A class that is neither labelled nor predicted in a case doesn't count there, and nor does a
    case without any class that counts. A false alarm scores 0.

    >>> logits = torch.tensor([[[[1.0, 0, 0, 0]], [[0, 1, 1, 1]]]])  # predicts 0, 1, 1, 1
    >>> ForegroundDice()(logits, torch.tensor([[[0, 0, 1, 1]]]))
    tensor(0.8000)
    """

    higher_is_better = True
    is_differentiable = False
    full_state_update = False
    total: Tensor
    cases: Tensor

    def __init__(self, ignore_index: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_index = ignore_index
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("cases", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        if labels.ndim == logits.ndim:
            labels = labels.squeeze(1)
        if labels.shape != (len(logits), *logits.shape[2:]):
            raise ValueError(
                f"Logits {tuple(logits.shape)} need labels (B, *S) or (B, 1, *S), got {tuple(labels.shape)}. "
                "Enlarge a coarse head with deepsup.rescale."
            )
        classes = logits.shape[1]
        predictions = logits.argmax(1)
        for predicted, truth in zip(predictions.flatten(1), labels.long().flatten(1), strict=True):
            if self.ignore_index is not None:
                counted = truth != self.ignore_index
                predicted, truth = predicted[counted], truth[counted]
            if (strays := truth[(truth < 0) | (truth >= classes)]).numel():
                raise ValueError(
                    f"Label {int(strays[0])} is not one of the {classes} classes that the logits have. "
                    "Give the network more classes, or make it the ignore_index."
                )
            overlap = truth[truth == predicted].bincount(minlength=classes)
            sizes = truth.bincount(minlength=classes) + predicted.bincount(minlength=classes)
            dice = (2 * overlap / sizes)[1:].nanmean()
            self.total += dice.nan_to_num()
            self.cases += ~dice.isnan()

    def compute(self) -> Tensor:
        return self.total / self.cases
