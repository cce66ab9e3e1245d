"""Soft Dice plus cross-entropy, over a softmax or over sigmoids."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ..supervision._errors import SupervisionError, describe
from ..supervision._traits import Activation
from ._kernels._pixels import PixelLoss
from ._loss import DenseLoss
from ._reduction import Dice, Reduction
from ._stage import Stage
from ._targets import fit_mask, fit_target, sum_dtype


class _Dice(DenseLoss):
    rescale = "nearest"
    _activation: ClassVar[Activation]
    class_weight: Tensor | None

    def __init__(
        self,
        include_background: bool = True,
        batch_dice: bool = False,
        ignore_index: int | None = None,
        smooth: float = 1e-5,
        dice_weight: float = 1.0,
        ce_weight: float = 1.0,
        class_weight: Sequence[float] | Tensor | None = None,
    ) -> None:
        super().__init__(ignore_index)
        for name, flag in {"include_background": include_background, "batch_dice": batch_dice}.items():
            if flag not in (True, False):
                raise SupervisionError(f"{name} must be True or False, but is {flag!r}. Name the arguments.")
        for name, value in {"smooth": smooth, "dice_weight": dice_weight, "ce_weight": ce_weight}.items():
            if not 0 <= value < float("inf"):
                raise SupervisionError(f"{name} must be a finite number of 0 or more, but is {value}.")
        if dice_weight == ce_weight == 0:
            raise SupervisionError("dice_weight and ce_weight are both 0, so nothing would be learned.")
        self.include_background, self.batch_dice, self.smooth = include_background, batch_dice, smooth
        self.dice_weight, self.ce_weight = dice_weight, ce_weight
        self.register_buffer("class_weight", _as_class_weight(class_weight), persistent=False)

    def _stage(self, head: Tensor, target: Tensor, weight: Tensor | None) -> Stage:
        class_weight = self._class_weight(head)
        pixels = PixelLoss(self._activation, target, weight, self.ignore_index, dice=True, on=class_weight)
        if self.dice_weight == 0:
            pixels = pixels._replace(dice=not pixels.can_index())  # only then is there a kernel without Dice's sums
            return Stage(pixels, head, self._check, Reduction(None, self.ce_weight))
        may_skip = weight is not None or self.ignore_index is not None
        dice = Dice(self.dice_weight, self.smooth, self.batch_dice, self.include_background, class_weight, may_skip)
        return Stage(pixels, head, self._check, Reduction(dice, self.ce_weight))

    def _class_weight(self, head: Tensor) -> Tensor | None:
        if self.class_weight is None:
            return None
        if len(self.class_weight) != head.shape[1]:
            raise SupervisionError(
                f"class_weight has {len(self.class_weight)} values, but the head {describe(head)} has "
                f"{head.shape[1]} channels. Give one for each, the background's too."
            )
        return self.class_weight.to(head.device, sum_dtype(head)).unsqueeze(1)


class DiceCE(_Dice):
    """1 − mean soft Dice, plus cross-entropy, for classes that exclude each other.

    With p = softmax(head), a class's Dice is (2·Σ p·t + smooth) / (Σ p + Σ t + smooth) over the counted
    pixels. The loss equals MONAI's ``DiceCELoss(to_onehot_y=True, softmax=True)``.

    The head is ``(B, C, *S)`` logits. The target is a label map ``(B, *S)`` or ``(B, 1, *S)`` of any
    dtype, or ``(B, C, *S)`` probabilities. Labels are resized by ``nearest``.

    Args:
        include_background: Whether class 0 is among those whose Dice is averaged.
        batch_dice: Sum over the whole batch, on all ranks, before dividing; else sample by sample.
        ignore_index: A label that marks pixels which don't count.
        smooth: Keeps the Dice of an absent class defined.
        dice_weight: The factor on the Dice term.
        ce_weight: The factor on the cross-entropy.
        class_weight: C factors, on each class's Dice loss, and on its pixels as in ``nn.CrossEntropyLoss``.

    >>> labels = torch.tensor([[0, 1, 255]])
    >>> DiceCE(ignore_index=255)(torch.zeros(1, 2, 3), labels)  # 1 − 1/2 + log(2)
    tensor(1.1931)
    """

    _activation = "softmax"

    def _stages(self, head: Tensor, target: Tensor, mask: Tensor | None) -> Stage:
        target = fit_target(head, target, labels=True)
        if head.shape[1] == 1:
            raise SupervisionError(
                f"The head {describe(head)} has one channel, whose softmax is always 1. "
                "Use DiceBCE, or give the background a channel."
            )
        weight = fit_mask(head, mask, self._check)
        if target.shape[1] > 1 and self.ignore_index in (0, 1):
            raise SupervisionError(
                f"ignore_index={self.ignore_index} is also a probability, and the target has a channel for "
                "each class. Pass a label map, or leave pixels out with a mask."
            )
        return self._stage(head, target, weight)


class DiceBCE(_Dice):
    """1 − mean soft Dice, plus binary cross-entropy, for one region or several that may overlap.

    It is :class:`DiceCE` with p = sigmoid(head), and takes the same arguments. The cross-entropy is the
    mean over counted pixels × channels, and ``class_weight`` weighs its positives, as torch's
    ``pos_weight`` does. ``include_background=False`` leaves channel 0 out of the Dice, unless it is the
    only one.

    Head and target are ``(B, C, *S)``; with one channel, the target may be ``(B, *S)``. Targets lie in 0..1.

    >>> DiceBCE()(torch.zeros(1, 1, 2), torch.tensor([[True, False]]))  # 1 − 1/2 + log(2)
    tensor(1.1931)
    """

    _activation = "sigmoid"

    def _stages(self, head: Tensor, target: Tensor, mask: Tensor | None) -> Stage:
        target = fit_target(head, target, advice="Give each region a channel; for a label map, use DiceCE.")
        return self._stage(head, target, fit_mask(head, mask, self._check))


def _as_class_weight(values: Sequence[float] | Tensor | None) -> Tensor | None:
    if values is None:
        return None
    weight = torch.as_tensor(values).detach().clone()
    if weight.ndim != 1 or not (weight.isfinite().all() and (weight >= 0).all() and weight.any()):
        raise SupervisionError(
            f"class_weight must list a finite weight >= 0 for each class, not all 0, but is {values}."
        )
    return weight
