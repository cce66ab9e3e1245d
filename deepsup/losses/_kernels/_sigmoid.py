"""Sums over p = sigmoid(head), around the binary cross-entropy −on·log p − off·log(1 − p).

With both = on + off, that is both·softplus(head) − on·head, and its derivative is both·p − on.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._tiles import Sums, by_class, by_sample, dice_slopes, staged, times, times_


class WeightedBCE(NamedTuple):
    """The cross-entropy alone, with on = positive × gain: ``(B, C, N)`` and ``(B, 1, 1)``."""

    positive: Tensor
    gain: Tensor
    both: Tensor

    def formula(self, head: Tensor) -> Sums:
        return (_entropy_formula(head, self.positive * self.gain, self.both),)

    def forward(self, head: Tensor, work: Tensor) -> Sums:
        on = self.positive * self.gain
        entropy = _entropy_and_sigmoid(staged(head, work), on, self.both, out=work)
        work.mul_(self.both).sub_(on)
        return (entropy,)

    def backward(self, work: Tensor, slopes: Tensor) -> None:
        work.mul_(slopes)


class DenseSigmoid(NamedTuple):
    """Σ w·p·t and Σ w·p for each class, and the cross-entropy with on = w·k·t and off = w·(1 − t)."""

    target: Tensor
    weight: Tensor | None
    class_weight: Tensor | None

    def formula(self, head: Tensor) -> Sums:
        p = times(head.sigmoid(), self.weight)
        entropy = _entropy_formula(head, *self._on_and_both(self.target, self.weight))
        return by_class(p * self.target), by_class(p), entropy

    def forward(self, head: Tensor, work: Tensor) -> Sums:
        entropy = _entropy_and_sigmoid(staged(head, work), *self._on_and_both(self.target, self.weight), out=work)
        p = times(work, self.weight)
        return by_class(p * self.target), by_class(p), entropy

    def backward(self, work: Tensor, slopes: Tensor) -> None:
        p, (a, b, c) = work, dice_slopes(slopes)
        dice = (self.target * a).add_(b).mul_(p)
        dice.addcmul_(dice, p, value=-1)
        on, both = self._on_and_both(self.target, None)
        times_(torch.addcmul(dice, times_(p, both).sub_(on), c, out=p), self.weight)

    def _on_and_both(self, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.class_weight is None:
            return times(target, weight), weight
        on = target * self.class_weight
        return times(on, weight), times(on + (1 - target), weight)


def _entropy_formula(logits: Tensor, on: Tensor, both: Tensor | None) -> Tensor:
    off = (1 if both is None else both) - on
    return -by_sample(on * F.logsigmoid(logits) + off * F.logsigmoid(-logits))


def _entropy_and_sigmoid(logits: Tensor, on: Tensor, both: Tensor | None, out: Tensor) -> Tensor:
    """The summed cross-entropy, and p in ``out``, which may be ``logits``.

    softplus(x) = relu(x) − log max(p, 1 − p): no second exponential, and no logarithm of a value below ½.
    """
    # The two large terms cancel first, so that a confident pixel keeps its small loss.
    losses = times_(logits.relu(), both).addcmul_(on, logits, value=-1)
    p = torch.sigmoid(logits, out=out)
    return by_sample(losses.sub_(times_((1 - p).clamp_min_(p).log_(), both)))
