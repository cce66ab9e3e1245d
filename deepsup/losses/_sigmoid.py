"""Sums over p = sigmoid(head), around the binary cross-entropy −on·log p − off·log(1 − p).

With both = on + off, that is both·softplus(head) − on·head, and its derivative is both·p − on.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._kernel import tiles, times, times_


class WeightedBCE(NamedTuple):
    """The cross-entropy alone, with on = positive × gain: ``(B, C, N)`` and ``(B, 1, 1)``."""

    positive: Tensor
    gain: Tensor
    both: Tensor

    def formula(self, head: Tensor) -> tuple[Tensor, ...]:
        return (_entropy_formula(head, self.positive * self.gain, self.both),)

    def forward(self, head: Tensor, work: Tensor) -> tuple[Tensor, ...]:
        entropy = work.new_zeros(())
        for tile in tiles(head):
            p, on, both = tile(work), tile(self.positive) * tile(self.gain), tile(self.both)
            entropy += _entropy_and_sigmoid(tile.load(head, work), on, both, out=p)
            p.mul_(both).sub_(on)
        return (entropy,)

    def backward(self, work: Tensor, grads: tuple[Tensor, ...]) -> None:
        work.mul_(grads[0])


class DenseSigmoid(NamedTuple):
    """Σ w·p·t and Σ w·p, ``(B, C, 1)``, and the cross-entropy with on = w·k·t and off = w·(1 − t)."""

    target: Tensor
    weight: Tensor | None
    class_weight: Tensor | None

    def formula(self, head: Tensor) -> tuple[Tensor, ...]:
        p = times(head.sigmoid(), self.weight)
        entropy = _entropy_formula(head, *self._on_and_both(self.target, self.weight))
        return (p * self.target).sum(2, keepdim=True), p.sum(2, keepdim=True), entropy

    def forward(self, head: Tensor, work: Tensor) -> tuple[Tensor, ...]:
        shape = *work.shape[:2], 1
        overlap, predicted, entropy = work.new_zeros(shape), work.new_zeros(shape), work.new_zeros(())
        for tile in tiles(head):
            logits, target, weight = tile.load(head, work), tile(self.target), tile(self.weight)
            entropy += _entropy_and_sigmoid(logits, *self._on_and_both(target, weight), out=tile(work))
            p = times(tile(work), weight)
            tile(overlap).add_((p * target).sum(2, keepdim=True))
            tile(predicted).add_(p.sum(2, keepdim=True))
        return overlap, predicted, entropy

    def backward(self, work: Tensor, grads: tuple[Tensor, ...]) -> None:
        a, b, c = grads
        for tile in tiles(work):
            p, target = tile(work), tile(self.target)
            dice = (target * tile(a)).add_(tile(b)).mul_(p)
            dice.addcmul_(dice, p, value=-1)
            on, both = self._on_and_both(target, None)
            times_(torch.addcmul(dice, times_(p, both).sub_(on), c, out=p), tile(self.weight))

    def _on_and_both(self, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.class_weight is None:
            return times(target, weight), weight
        on = target * self.class_weight
        return times(on, weight), times(on + (1 - target), weight)


def _entropy_formula(logits: Tensor, on: Tensor, both: Tensor | None) -> Tensor:
    off = (1 if both is None else both) - on
    return -(on * F.logsigmoid(logits) + off * F.logsigmoid(-logits)).sum()


def _entropy_and_sigmoid(logits: Tensor, on: Tensor, both: Tensor | None, out: Tensor) -> Tensor:
    """The summed cross-entropy, and p in ``out``, which may be ``logits``.

    softplus(x) = relu(x) − log max(p, 1 − p): no second exponential, and no logarithm of a value below ½.
    """
    # The two large terms cancel first, so that a confident pixel keeps its small loss.
    losses = times_(logits.relu(), both).addcmul_(on, logits, value=-1)
    p = torch.sigmoid(logits, out=out)
    return losses.sub_(times_((1 - p).clamp_min_(p).log_(), both)).sum()
