"""The mean squared error of heatmaps."""

from torch import Tensor

from ._kernels._pixels import PixelLoss
from ._loss import DenseLoss
from ._stage import Stage
from ._targets import fit_mask, fit_target


class HeatmapMSE(DenseLoss):
    """The mean squared error over the counted elements: Σ w·(head − target)² / Σ w, where w is the mask.

    Head and target are ``(B, K, *S)``; with one channel, the target may be ``(B, *S)``. A mask of shape
    ``(B, K, 1, 1)`` leaves out the keypoints that are not labelled. Targets are pooled by ``area``.

    >>> import torch
    >>> head, target = torch.zeros(1, 2, 4, 4), torch.ones(1, 2, 4, 4)
    >>> target[:, 1] = float("nan")
    >>> HeatmapMSE()(head, target, mask=torch.tensor([True, False]).view(1, 2, 1, 1))
    tensor(1.)
    """

    rescale = "area"

    def __init__(self) -> None:
        super().__init__(ignore_index=None)

    def _stages(self, head: Tensor, target: Tensor, mask: Tensor | None) -> Stage:
        pixels = PixelLoss("squared", fit_target(head, target), fit_mask(head, mask, self._check))
        return Stage(pixels, head, self._check)
