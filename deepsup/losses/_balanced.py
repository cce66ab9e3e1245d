"""HED's class-balanced cross-entropy."""

import torch
from torch import Tensor

from ._kernel import times
from ._loss import DenseLoss, PixelMean, divisor
from ._sigmoid import WeightedBCE
from ._targets import counted, drop_uncounted, fit_mask, fit_target, sum_dtype


class BalancedBCE(DenseLoss):
    """Binary cross-entropy on logits, in which an image's few positives weigh as much as its negatives.

    With p = sigmoid(head), and β the share of negatives among an image's counted pixels, it is the mean
    over the batch's counted pixels of −β·t·log p − (1 − β)·(1 − t)·log(1 − p). So an image without
    positives costs nothing. Targets are pooled by ``max``, which keeps thin edges.

    Head and target are ``(B, C, *S)``; with one channel, the target may be ``(B, *S)``.

    Args:
        ignore_index: A target value that marks pixels which don't count. All others lie in 0..1.

    >>> edges = torch.tensor([[1, 0, 0, 0, 2]])
    >>> BalancedBCE(ignore_index=2)(torch.zeros(1, 1, 5), edges)  # (3/4 + 3 × 1/4) × log(2) / 4
    tensor(0.2599)
    """

    rescale = "max"
    _activation = "sigmoid"

    def __init__(self, ignore_index: int | None = None) -> None:
        super().__init__(ignore_index)

    def _stages(self, head: Tensor, target: Tensor, mask: Tensor | None) -> PixelMean:
        dtype = sum_dtype(head)
        target, weight = drop_uncounted(
            fit_target(head, target), fit_mask(head, mask, self._check), self.ignore_index, dtype
        )
        self._check.shares(target)
        target = target.to(dtype)
        count = counted(target, weight)
        positive = times(target, weight)
        share = (positive.sum((1, 2)) / divisor(count)).view(-1, 1, 1)
        both = times(torch.lerp(share, 1 - share, target), weight)
        return PixelMean.of(WeightedBCE(positive, 1 - share, both), count.sum())
