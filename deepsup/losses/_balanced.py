"""HED's class-balanced cross-entropy."""

from torch import Tensor

from ._kernels._pixels import PixelLoss
from ._kernels._tiles import by_sample, times
from ._loss import DenseLoss
from ._reduction import divisor
from ._stage import Stage
from ._targets import counted, fit_mask, fit_target


class BalancedBCE(DenseLoss):
    """Binary cross-entropy on logits, in which an image's few positives weigh as much as its negatives.

    With p = sigmoid(head), and β the share of negatives among an image's counted pixels, it is the mean
    over the batch's counted pixels of −β·t·log p − (1 − β)·(1 − t)·log(1 − p). So an image without
    positives costs nothing. Targets are pooled by ``max``, which keeps thin edges.

    Head and target are ``(B, C, *S)``; with one channel, the target may be ``(B, *S)``.

    Args:
        ignore_index: A target value that marks pixels which don't count. All others lie in 0..1.

    >>> import torch
    >>> edges = torch.tensor([[1, 0, 0, 0, 2]])
    >>> BalancedBCE(ignore_index=2)(torch.zeros(1, 1, 5), edges)  # (3/4 + 3 × 1/4) × log(2) / 4
    tensor(0.2599)
    """

    rescale = "max"
    _activation = "sigmoid"

    def __init__(self, ignore_index: int | None = None) -> None:
        super().__init__(ignore_index)

    def _stages(self, head: Tensor, target: Tensor, mask: Tensor | None) -> Stage:
        pixels = PixelLoss("sigmoid", fit_target(head, target), fit_mask(head, mask, self._check), self.ignore_index)
        pixels = pixels.cleaned(head, self._check)
        share = by_sample(times(pixels.target, pixels.weight)) / divisor(counted(pixels.target, pixels.weight))
        return Stage(pixels._replace(on=1 - share, off=share, is_clean=True), head, self._check)
