"""The sums that Dice and cross-entropy need from p = softmax(head), with weights w and targets t.

They are Σ w·p·t and Σ w·p for each class, and −Σ w·k·t·log p, where k is the class weight. If these get the
gradients a, b and c, the logits get

    p·(g − Σ p·g + Σ h) − h,    with g = w·(a·t + b),  h = c·w·k·t,  and sums over the classes.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._tiles import Sums, by_class, by_sample, dice_slopes, times, times_

_DEPTH = 64  # see class_sums


class DenseSoftmax(NamedTuple):
    """The kernel for soft targets ``(B, C, N)``, and for labels of so few classes that comparing beats indexing."""

    target: Tensor
    weight: Tensor | None
    class_weight: Tensor | None

    def formula(self, head: Tensor) -> Sums:
        target, p = times(one_hot(self.target, head.shape[1], head.dtype, traced=True), self.weight), head.softmax(1)
        log_p = head.log_softmax(1).clamp_min(_lowest(head))
        entropy = -by_sample(times(target, self.class_weight) * log_p)
        return by_class(p * target), by_class(times(p, self.weight)), entropy

    def forward(self, head: Tensor, work: Tensor) -> Sums:
        log_p = _log_softmax(head, work)
        return self._sums(_exp(log_p, out=work), log_p)

    def forward_small(self, head: Tensor, dtype: torch.dtype) -> tuple[Sums, Tensor]:
        """The sums and a new ``work``, in fewer operations and with more arithmetic."""
        p = head.softmax(1, dtype)
        return self._sums(p, head.log_softmax(1, dtype)), p

    def _sums(self, p: Tensor, log_p: Tensor) -> Sums:
        """The kernel's sums. It overwrites ``log_p``."""
        target = times(one_hot(self.target, p.shape[1], p.dtype), self.weight)
        entropy = by_sample(times_(log_p.clamp_min_(_lowest(p)).mul_(target), self.class_weight)).neg_()
        return by_class(torch.mul(p, target, out=log_p)), by_class(times(p, self.weight)), entropy

    def backward(self, work: Tensor, slopes: Tensor) -> None:
        p, target, (a, b, c) = work, one_hot(self.target, work.shape[1], work.dtype), dice_slopes(slopes)
        # p·g − h, whose sum over the classes is the rest of the formula.
        direct = (target * a).add_(b).mul_(p).addcmul_(target, times(c, self.class_weight), value=-1)
        times_(direct, self.weight)
        torch.addcmul(direct, p, direct.sum(1, keepdim=True), value=-1, out=p)


class IndexedSoftmax(NamedTuple):
    """The kernel for int64 labels ``(B, 1, N)``. It picks one value from each pixel, so it moves the fewest bytes."""

    labels: Tensor
    weight: Tensor | None
    share: Tensor | None  # w·k of each pixel

    def formula(self, head: Tensor) -> Sums:
        p = head.softmax(1)
        overlap = class_sums(self.labels, times(p.gather(1, self.labels), self.weight), head.shape[1])
        entropy = -by_class(times(head.log_softmax(1).gather(1, self.labels).clamp_min(_lowest(p)), self.share))
        return overlap, by_class(times(p, self.weight)), entropy

    def forward(self, head: Tensor, work: Tensor) -> Sums:
        log_p = _log_softmax(head, work)
        p, picked = _exp(log_p, out=work), log_p.gather(1, self.labels)
        entropy = by_class(picked if self.share is None else picked.clamp_min_(_lowest(p)) * self.share).neg_()
        overlap = class_sums(self.labels, times_(_exp(picked, out=picked), self.weight), p.shape[1])
        return overlap, by_class(p if self.weight is None else torch.mul(p, self.weight, out=log_p)), entropy

    def backward(self, work: Tensor, slopes: Tensor) -> None:
        p, (a, b, c) = work, dice_slopes(slopes)
        at_label = p.gather(1, self.labels).mul_(a.mT.gather(2, self.labels))
        times_(at_label, self.weight).sub_(times(c, self.share))
        spread = times_(p * b, self.weight)
        torch.addcmul(spread, p, spread.sum(1, keepdim=True).add_(at_label), value=-1, out=p)
        p.scatter_add_(1, self.labels, at_label)


class CrossEntropy(NamedTuple):
    """The cross-entropy alone, for int64 labels. With label smoothing ε, t is (1 − ε)·one-hot + ε/C."""

    labels: Tensor
    share: Tensor  # (1 − ε)·w·k of each pixel
    spread: Tensor | None  # ε/C·w of each pixel
    class_weight: Tensor

    def formula(self, head: Tensor) -> Sums:
        return (self._entropy(head.log_softmax(1)),)

    def forward(self, head: Tensor, work: Tensor) -> Sums:
        log_p = _log_softmax(head, work)
        if self.spread is None:
            _exp(log_p, out=work).mul_(self.share)
        else:
            _exp(log_p, out=work).mul_(self.share + self.spread * self.class_weight.sum())
            work.addcmul_(self.spread, self.class_weight, value=-1)
        work.scatter_add_(1, self.labels, -self.share)
        return (self._entropy(log_p),)

    def backward(self, work: Tensor, slopes: Tensor) -> None:
        work.mul_(slopes)

    def _entropy(self, log_p: Tensor) -> Tensor:
        likelihood = log_p.gather(1, self.labels).clamp_min(_lowest(log_p)) * self.share
        if self.spread is not None:
            likelihood = likelihood + (log_p * self.class_weight).sum(1, keepdim=True) * self.spread
        return -by_class(likelihood)


def one_hot(target: Tensor, classes: int, dtype: torch.dtype, *, traced: bool = False) -> Tensor:
    """Labels ``(B, 1, N)`` as ``(B, C, N)``. A soft target stays as it is."""
    batch, channels, pixels = target.shape
    if channels > 1:
        return target
    labels, each = target.to(dtype), torch.arange(classes, dtype=dtype, device=target.device).unsqueeze(1)
    if traced:
        return (labels == each).to(dtype)
    return torch.eq(labels, each, out=labels.new_empty(batch, classes, pixels))  # only this is vectorised


def class_sums(labels: Tensor, values: Tensor, classes: int) -> Tensor:
    """Sum ``(B, 1, N)`` values by label, into ``(B, C, 1)``.

    Adding a million values to one float32 bin loses three digits, and a GPU's threads queue for it. So
    each class has many bins, of at most ``_DEPTH`` values each, which are then summed pairwise.
    """
    batch, _, pixels = labels.shape
    if spare := -pixels % _DEPTH:
        labels, values = F.pad(labels, (0, spare)), F.pad(values, (0, spare))
    shape = batch, _DEPTH, (pixels + spare) // _DEPTH
    bins = values.new_zeros(batch, classes, shape[2])
    return by_class(bins.scatter_add(1, labels.reshape(shape), values.reshape(shape)))


def _log_softmax(head: Tensor, work: Tensor) -> Tensor:
    """The log-softmax over the classes, in the layout of ``work``."""
    return head.mT.log_softmax(2, work.dtype).mT if work.stride(1) == 1 else head.log_softmax(1, work.dtype)


def _exp(values: Tensor, out: Tensor) -> Tensor:
    """Scaling and ``exp2`` take half the time of ``exp`` on some CPUs, and far less where values underflow."""
    return torch.mul(values, math.log2(math.e), out=out).exp2_() if values.is_cpu else torch.exp(values, out=out)


def _lowest(like: Tensor) -> float:
    """A floor for log p: a class ruled out by a logit of -inf must cost 0 where it is absent, not 0 × inf."""
    return torch.finfo(like.dtype).min
