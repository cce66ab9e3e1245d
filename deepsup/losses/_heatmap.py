"""The mean squared error of heatmaps."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._kernel import tiles, times, times_
from ._loss import DenseLoss, PixelMean
from ._targets import counted, drop_uncounted, fit_mask, fit_target, sum_dtype


class SquaredError(NamedTuple):
    """Σ w·(head − target)²."""

    target: Tensor
    weight: Tensor | None

    def formula(self, head: Tensor) -> tuple[Tensor, ...]:
        return (times((head - self.target).square(), self.weight).sum(),)

    def forward(self, head: Tensor, work: Tensor) -> tuple[Tensor, ...]:
        sums = []
        for tile in tiles(head):
            error = torch.sub(tile.load(head, work), tile(self.target), out=tile(work))
            sums.append(times_(error * error, tile(self.weight)).sum())
        return (sums[0] if len(sums) == 1 else sum(sums, work.new_zeros(())),)

    def backward(self, work: Tensor, grads: tuple[Tensor, ...]) -> None:
        factor = grads[0] + grads[0]
        for tile in tiles(work):
            tile(work).mul_(times(factor, tile(self.weight)))


class HeatmapMSE(DenseLoss):
    """The mean squared error over the counted elements: Σ w·(head − target)² / Σ w, where w is the mask.

    Head and target are ``(B, K, *S)``; with one channel, the target may be ``(B, *S)``. A mask of shape
    ``(B, K, 1, 1)`` leaves out the keypoints that are not labelled. Targets are pooled by ``area``.

    >>> head, target = torch.zeros(1, 2, 4, 4), torch.ones(1, 2, 4, 4)
    >>> target[:, 1] = float("nan")
    >>> HeatmapMSE()(head, target, mask=torch.tensor([True, False]).view(1, 2, 1, 1))
    tensor(1.)
    """

    rescale = "area"

    def __init__(self) -> None:
        super().__init__(ignore_index=None)

    def _stages(self, head: Tensor, target: Tensor, mask: Tensor | None) -> PixelMean:
        target = fit_target(head, target).to(sum_dtype(head))
        target, weight = drop_uncounted(target, fit_mask(head, mask, self._check), None, target.dtype)
        return PixelMean.of(SquaredError(target, weight), counted(target, weight).sum())
