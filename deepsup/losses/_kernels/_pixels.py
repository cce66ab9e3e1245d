"""What a loss asks of each pixel, and the choice of the torch kernel that does it."""

from contextlib import suppress
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._torch_private import in_func_transform
from .._targets import counted, drop_uncounted, sum_dtype
from .._values import ValueCheck
from ._sigmoid import DenseSigmoid, WeightedBCE
from ._softmax import CrossEntropy, DenseSoftmax, IndexedSoftmax, class_sums, one_hot
from ._squared import SquaredError
from ._tiles import Kernel, Sums, by_class, by_sample, is_small, tiles, times

_FEW_CLASSES = 12  # up to here, a CPU's cache makes DenseSoftmax the quicker kernel for labels


class Prepared(NamedTuple):
    """A kernel, and the sums that need no head: Σ w·t of each class, for Dice, then the weight of what counts."""

    kernel: Kernel
    known: Sums


class PixelLoss(NamedTuple):
    """The per-pixel half of a loss, with its target unchanged. Triton's kernels take it as it is.

    Attributes:
        kind: A cross-entropy over a softmax or over sigmoids, or the squared error.
        target: ``(B, C, N)``, or under a softmax labels ``(B, 1, N)``.
        weight: ``(B, C or 1, N or 1)``.
        dice: Whether Dice's sums are wanted too.
        on: A factor on the cross-entropy of positives: ``(C, 1)``, or ``(B, 1, 1)`` together with ``off``.
        off: The same for a sigmoid's negatives.
        smoothing: Label smoothing, as in torch; without Dice only.
        is_clean: Whether :meth:`cleaned` has nothing left to do.
    """

    kind: Literal["softmax", "sigmoid", "squared"]
    target: Tensor
    weight: Tensor | None
    ignore_index: int | None = None
    dice: bool = False
    on: Tensor | None = None
    off: Tensor | None = None
    smoothing: float = 0.0
    is_clean: bool = False

    def has_labels(self) -> bool:  # no property: torch 2.9 can't compile one of a named tuple
        return self.kind == "softmax" and self.target.shape[1] == 1

    def can_index(self) -> bool:
        """Whether a pixel has one label and one weight."""
        return self.has_labels() and (self.weight is None or self.weight.shape[1] == 1)

    def needs_formula(self) -> bool:
        """Whether the compiler or ``torch.func`` is tracing, or the target itself wants a gradient."""
        if torch.compiler.is_compiling() or in_func_transform():
            return True
        return self.target.requires_grad or (self.weight is not None and self.weight.requires_grad)

    def cleaned(self, head: Tensor, check: ValueCheck | None = None) -> "PixelLoss":
        """The same with ignored pixels at weight 0, and a target that is 0 wherever its weight is."""
        if self.is_clean:
            return self
        target, weight = drop_uncounted(self.target, self.weight, self.ignore_index, sum_dtype(head))
        if check is not None and self.has_labels():
            check.labels(target, head.shape[1])
        elif check is not None and self.kind != "squared":
            check.shares(target)
        target = target if self.has_labels() else target.to(sum_dtype(head))
        if target is self.target and weight is self.weight:
            return self
        return self._replace(target=target, weight=weight, ignore_index=None, is_clean=True)

    def prepared(self, head: Tensor, check: ValueCheck | None = None) -> Prepared:
        """The kernel in torch's operations, for heads with this one's channels, dtype and device."""
        can_scatter = self.dice and self.has_labels() and not (self.target.is_floating_point() or self.needs_formula())
        if can_scatter and is_small(head) and head.shape[1] <= _FEW_CLASSES:
            with suppress(RuntimeError):  # scatter_ refuses a bad label, and only then need the check find it
                return _for_small_head(self.cleaned(head), head.shape[1], sum_dtype(head))
        clean = self.cleaned(head, check)
        target, weight = clean.target, clean.weight
        if self.has_labels():
            return (_for_labels if self.dice else _for_cross_entropy)(clean, head.shape[1], sum_dtype(head))
        count = counted(target, weight)
        if self.kind == "squared":
            return Prepared(SquaredError(target, weight), (count,))
        if self.on is not None and self.off is not None:
            both = times(torch.lerp(self.off, self.on, target), weight)
            return Prepared(WeightedBCE(times(target, weight), self.on, both), (count,))
        volume = by_class(times(target, weight))
        if self.kind == "sigmoid":
            return Prepared(DenseSigmoid(target, weight, self.on), (volume, count))
        return Prepared(DenseSoftmax(target, weight, self.on), (volume, count / head.shape[1]))


def _for_small_head(pixels: PixelLoss, classes: int, dtype: torch.dtype) -> Prepared:
    batch, _, count = pixels.target.shape
    hot = torch.zeros((batch, classes, count), dtype=dtype, device="cpu").scatter_(1, pixels.target.long(), 1.0)
    volume = by_class(times(hot, pixels.weight))
    return Prepared(DenseSoftmax(hot, pixels.weight, pixels.on), (volume, by_sample(times(volume, pixels.on))))


def _for_labels(pixels: PixelLoss, classes: int, dtype: torch.dtype) -> Prepared:
    target, weight, class_weight = pixels.target, pixels.weight, pixels.on
    kernel: Kernel
    if pixels.can_index() and (classes > _FEW_CLASSES or not target.is_cpu):
        labels = target.long()
        share = weight if class_weight is None else times(class_weight.squeeze(1)[labels], weight)
        kernel, volume = IndexedSoftmax(labels, weight, share), class_sums(labels, _weights(pixels, dtype), classes)
    elif (is_traced := pixels.needs_formula()) or len(cover := tiles(target, classes)) == 1:  # small enough to keep
        hot = one_hot(target, classes, dtype, traced=is_traced)
        kernel, volume = DenseSoftmax(hot, weight, class_weight), by_class(times(hot, weight))
    else:
        kernel = DenseSoftmax(target.to(torch.uint8 if classes <= 256 else torch.int32), weight, class_weight)
        volume = target.new_zeros((len(target), classes, 1), dtype=dtype)
        for tile in cover:
            part = tile.cut(kernel)
            tile(volume).add_(by_class(times(one_hot(part.target, classes, dtype), part.weight)))
    return Prepared(kernel, (volume, by_sample(times(volume, class_weight))))


def _for_cross_entropy(pixels: PixelLoss, classes: int, dtype: torch.dtype) -> Prepared:
    labels, weight = pixels.target.long(), _weights(pixels, dtype)
    share = weight if pixels.on is None else pixels.on.squeeze(1)[labels] * weight
    count, spread = by_class(share), None
    if pixels.smoothing:
        share, spread = share * (1 - pixels.smoothing), weight * (pixels.smoothing / classes)
    class_weight = weight.new_ones(classes, 1) if pixels.on is None else pixels.on
    return Prepared(CrossEntropy(labels, share, spread, class_weight), (count,))


def _weights(pixels: PixelLoss, dtype: torch.dtype) -> Tensor:
    """A weight for each label."""
    weight = pixels.target.new_ones((), dtype=dtype) if pixels.weight is None else pixels.weight
    return weight.expand_as(pixels.target)
