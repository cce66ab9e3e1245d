"""Losses on some rows of logits ``(n, V)``, each with its gradient."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._nested import widen
from ..deferred._call import Projection


class Logits:
    """The rows ``(N, V)`` of a projection, or of a tensor, in at least float32."""

    def __init__(self, source: Projection | Tensor) -> None:
        self.x = (source if isinstance(source, Tensor) else source.x).detach().flatten(0, -2)
        self.weight, self._bias = None, None
        if isinstance(source, Projection):
            self.x, self.weight = self.x.to(source.dtype), source.weight.detach().to(source.dtype)
            self._bias = None if source.bias is None else source.bias.detach().to(source.dtype)
        self._buffer: Tensor | None = None

    def of(self, rows: Tensor) -> Tensor:
        """These rows' logits. They are the caller's until the next call, which must not ask for more."""
        x = self.x.index_select(0, rows)
        if self.weight is None:
            return widen(x)
        if self._buffer is None:  # on a CPU, touching fresh memory costs as much as the softmax
            self._buffer = x.new_empty(len(x), len(self.weight))
        if self._bias is None:
            return widen(torch.mm(x, self.weight.T, out=self._buffer[: len(x)]))
        return widen(torch.addmm(self._bias, x, self.weight.T, out=self._buffer[: len(x)]))


class RowLoss(Protocol):
    def __call__(self, logits: Tensor, rows: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Each row's loss, and the gradient of ``Σ factors · losses`` by the logits, which it overwrites."""


class CrossEntropyRows(NamedTuple):
    """``−Σ_c t_c log p_c`` with ``t = w · ((1 − ε) onehot(label) + ε / V)``. Its gradient is ``p Σ t − t``."""

    labels: Tensor
    class_weight: Tensor | None
    smoothing: float

    def __call__(self, logits: Tensor, rows: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor | None]:
        labels, (_, classes) = self.labels.index_select(0, rows)[:, None], logits.shape
        logits -= logits.amax(1, keepdim=True)
        picked = logits.gather(1, labels)
        weight = logits.new_ones(classes) if self.class_weight is None else self.class_weight.to(logits.dtype)
        on_label, on_all = weight[labels] * (1 - self.smoothing), weight * (self.smoothing / classes)
        mass, picked = on_label, picked * on_label
        if self.smoothing:
            mass, picked = mass + on_all.sum(), picked + logits @ on_all[:, None]
        sums = logits.exp_().sum(1, keepdim=True)
        losses = (mass * sums.log() - picked)[:, 0]
        if factors is None:
            return losses, None
        gradient = logits.mul_(factors[:, None] * mass / sums).scatter_add_(1, labels, -factors[:, None] * on_label)
        return losses, gradient.addr_(factors, on_all, alpha=-1) if self.smoothing else gradient


class DistillRows(NamedTuple):
    """``T² KL(q ‖ p)`` of the teacher's and the student's softmax at temperature T. Its gradient is ``T (p − q)``."""

    teacher: Logits
    temperature: float

    def __call__(self, logits: Tensor, rows: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor | None]:
        log_q = self.teacher.of(rows).to(logits.dtype).div_(self.temperature).log_softmax(1)
        log_p = logits.div_(self.temperature).log_softmax(1)
        # A class that the teacher rules out with -inf would give 0 · inf.
        gaps = torch.sub(log_q, log_p, out=logits).masked_fill_(log_q.isneginf(), 0)
        q = log_q.exp_()
        losses = gaps.mul_(q).sum(1) * self.temperature**2
        return losses, None if factors is None else log_p.exp_().sub_(q).mul_(factors[:, None] * self.temperature)
