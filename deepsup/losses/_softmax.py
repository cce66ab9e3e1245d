"""The sums that Dice and cross-entropy need from p = softmax(head), with weights w and targets t.

Both kernels return Σ w·p·t and Σ w·p for each sample and class, ``(B, C, 1)``, and the scalar
−Σ w·k·t·log p, where k is the class weight. If these get the gradients a, b and c, the logits get

    p·(g − Σ p·g + Σ h) − h,    with g = w·(a·t + b),  h = c·w·k·t,  and sums over the classes.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._kernel import Tile, needs_formula, tiles, times, times_

_DEPTH = 64  # see _class_sums


class DenseSoftmax(NamedTuple):
    """For soft targets ``(B, C, N)``, and for labels ``(B, 1, N)`` of so few classes that comparing
    each class with a tile of them is quicker than indexing."""

    target: Tensor
    weight: Tensor | None
    class_weight: Tensor | None

    def volume(self, classes: int, dtype: torch.dtype) -> Tensor:
        """Σ w·t, ``(B, C, 1)``."""
        like = self.target.new_empty((), dtype=dtype).expand(len(self.target), classes, self.target.shape[2])
        if needs_formula(self):
            return self._weighted(like).sum(2, keepdim=True)
        volume = like.new_zeros(len(like), classes, 1)
        for tile in tiles(like):
            tile(volume).add_(times(self._dense(tile, tile(like)), tile(self.weight)).sum(2, keepdim=True))
        return volume

    def formula(self, head: Tensor) -> tuple[Tensor, ...]:
        target, p = self._weighted(head), head.softmax(1)
        log_p = head.log_softmax(1).clamp_min(torch.finfo(head.dtype).min)
        entropy = -(times(target, self.class_weight) * log_p).sum()
        return (p * target).sum(2, keepdim=True), times(p, self.weight).sum(2, keepdim=True), entropy

    def forward(self, head: Tensor, work: Tensor) -> tuple[Tensor, ...]:
        overlap, predicted, entropy = _zeros(work)
        for tile in tiles(head):
            logits, p, weight = tile.load(head, work), tile(work), tile(self.weight)
            target = times(self._dense(tile, p), weight)
            shares = times(target, self.class_weight)
            # A class ruled out by a logit of -inf must cost 0 where it is absent, not 0 × inf.
            torch.sub(logits, logits.amax(1, keepdim=True), out=p).clamp_min_(torch.finfo(p.dtype).min)
            scratch = shares * p
            entropy -= scratch.sum()
            sums_to_one = shares is target and weight is None and self.target.shape[1] == 1
            entropy += times_(_normalise_(p), None if sums_to_one else shares.sum(1, keepdim=True)).sum()
            tile(overlap).add_(torch.mul(p, target, out=scratch).sum(2, keepdim=True))
            tile(predicted).add_(times(p, weight).sum(2, keepdim=True))
        return overlap, predicted, entropy

    def backward(self, work: Tensor, grads: tuple[Tensor, ...]) -> None:
        a, b, c = grads
        c = times(c, self.class_weight)
        for tile in tiles(work):
            p = tile(work)
            target = self._dense(tile, p)
            # p·g − h, whose sum over the classes is the rest of the formula.
            direct = (target * tile(a)).add_(tile(b)).mul_(p).addcmul_(target, c, value=-1)
            times_(direct, tile(self.weight))
            torch.addcmul(direct, p, direct.sum(1, keepdim=True), value=-1, out=p)

    def _weighted(self, like: Tensor) -> Tensor:
        target = self.target == _classes(like) if self.target.shape[1] == 1 else self.target
        return times(target.to(like.dtype), self.weight)

    def _dense(self, tile: Tile, like: Tensor) -> Tensor:
        target = tile(self.target).to(like.dtype)
        if target.shape[1] > 1:
            return target
        return torch.eq(target, _classes(like), out=like.new_empty(like.shape))


class IndexedSoftmax(NamedTuple):
    """For int64 labels ``(B, 1, N)`` of many classes: t only ever picks one value from each pixel."""

    labels: Tensor
    weight: Tensor | None
    share: Tensor | None  # w·k of each pixel

    def volume(self, classes: int, dtype: torch.dtype) -> Tensor:
        """Σ w·t, ``(B, C, 1)``."""
        weight = self.labels.new_ones((), dtype=dtype) if self.weight is None else self.weight
        return _class_sums(self.labels, weight.expand_as(self.labels), classes)

    def formula(self, head: Tensor) -> tuple[Tensor, ...]:
        p = head.softmax(1)
        overlap = _class_sums(self.labels, times(p.gather(1, self.labels), self.weight), head.shape[1])
        entropy = -times(head.log_softmax(1).gather(1, self.labels), self.share).sum()
        return overlap, times(p, self.weight).sum(2, keepdim=True), entropy

    def forward(self, head: Tensor, work: Tensor) -> tuple[Tensor, ...]:
        overlap, predicted, entropy = _zeros(work)
        for tile in tiles(head):
            logits, p, labels, weight = (
                tile.load(head, work),
                tile(work),
                tile(self.labels),
                tile(self.weight),
            )
            torch.sub(logits, logits.amax(1, keepdim=True), out=p)
            log_p = p.gather(1, labels).clamp_min_(torch.finfo(p.dtype).min)
            log_p -= _normalise_(p)
            entropy -= times(log_p, tile(self.share)).sum()
            tile(overlap).add_(_class_sums(labels, times_(_exp_(log_p), weight), p.shape[1]))
            tile(predicted).add_(times(p, weight).sum(2, keepdim=True))
        return overlap, predicted, entropy

    def backward(self, work: Tensor, grads: tuple[Tensor, ...]) -> None:
        a, b, c = grads
        for tile in tiles(work):
            p, labels, weight = tile(work), tile(self.labels), tile(self.weight)
            at_label = p.gather(1, labels).mul_(tile(a).mT.gather(2, labels))
            times_(at_label, weight).sub_(times(c, tile(self.share)))
            spread = times_(p * tile(b), weight)
            torch.addcmul(spread, p, spread.sum(1, keepdim=True).add_(at_label), value=-1, out=p)
            p.scatter_add_(1, labels, at_label)


def _class_sums(labels: Tensor, values: Tensor, classes: int) -> Tensor:
    """Sum ``(B, 1, N)`` values by label, into ``(B, C, 1)``.

    Adding a million values to one float32 bin loses three digits, and a GPU's threads queue for it. So
    each class has many bins, of at most ``_DEPTH`` values each, which are then summed pairwise.
    """
    batch, _, pixels = labels.shape
    if spare := -pixels % _DEPTH:
        labels, values = F.pad(labels, (0, spare)), F.pad(values, (0, spare))
    shape = batch, _DEPTH, (pixels + spare) // _DEPTH
    bins = values.new_zeros(batch, classes, shape[2])
    return bins.scatter_add(1, labels.reshape(shape), values.reshape(shape)).sum(2, keepdim=True)


def _normalise_(shifted: Tensor) -> Tensor:
    """Turn logits whose maximum is 0 into probabilities, and return the log of the divisor."""
    total = _exp_(shifted).sum(1, keepdim=True)
    shifted.div_(total)
    return total.log_()


def _exp_(values: Tensor) -> Tensor:
    """On a CPU, scaling and ``exp2`` together take two thirds of the time of ``exp``."""
    return values.mul_(math.log2(math.e)).exp2_() if values.is_cpu else values.exp_()


def _classes(like: Tensor) -> Tensor:
    return torch.arange(like.shape[1], dtype=like.dtype, device=like.device).unsqueeze(1)


def _zeros(work: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = *work.shape[:2], 1
    return work.new_zeros(shape), work.new_zeros(shape), work.new_zeros(())
