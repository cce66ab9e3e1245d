"""Losses and their backward one sample at a time, as far as the heads."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._autograd_nodes import leaves_of, nodes_below
from ...supervision._known_gradient import KnownGradient
from ...supervision._nested import map_tensors, sample_count, tensors_in, widen
from ...supervision._ranks import this_rank_only
from ...supervision.scoring._entry import Entry, HeadLoss, mean_of

FIRST_ORDER = "Losses that are sent backward sample by sample have no second derivative."


def one_by_one(entries: Sequence[Entry]) -> dict[str, tuple[Tensor, HeadLoss]]:
    """Each entry's loss on each sample alone, ``(B,)``, and their mean.

    A sample's losses are computed and sent backward to the heads before the next sample's, so only one such
    graph is alive at a time.
    """
    heads = {entry.name: _HeadBySample(entry) for entry in entries}
    with this_rank_only():
        for i in range(sample_count(entries[0].node.value) if entries else 0):
            _send_back(list(heads.values()), i)
    return {name: (head.losses(), mean_of(head.scores)) for name, head in heads.items()}


def _send_back(heads: list["_HeadBySample"], i: int) -> None:
    losses, places = [], []
    for head in heads:
        loss, sources = head.score(i)
        reached = [loss] if loss in sources else leaves_of(nodes_below(loss.grad_fn))
        if any(leaf not in sources for leaf in reached):
            # The loss uses parameters, which other heads and samples may use too: it goes back by itself.
            gradients = torch.autograd.grad(loss, reached, retain_graph=True, allow_unused=True)
            for leaf, gradient in zip(reached, gradients, strict=True):
                head.enter(i, sources.get(leaf, leaf), gradient, is_head=leaf in sources)
        elif reached:
            losses.append(loss)
            places += [(head, leaf, sources[leaf]) for leaf in reached]
    if losses:
        gradients = torch.autograd.grad(losses, [leaf for _, leaf, _ in places], allow_unused=True)
        for (head, _, source), gradient in zip(places, gradients, strict=True):
            head.enter(i, source, gradient, is_head=True)


class _HeadBySample:
    """One head's losses and gradients, sample by sample."""

    def __init__(self, entry: Entry) -> None:
        self.scores: list[HeadLoss] = []
        self._samples, self._loss = entry.samples(), entry.score_on
        self._sources = tensors_in(entry.node.value)
        batch = (len(self._samples),)
        # In float32 until the scaler's factor arrives: in float16 most would underflow. Rows that no loss reaches
        # stay 0, so that DDP still finds their parameters used.
        self._rows = {t: widen(torch.zeros_like(t)) for t in self._sources if t.requires_grad and t.shape[:1] == batch}
        self._shared: dict[Tensor, dict[int, Tensor]] = defaultdict(dict)

    def score(self, i: int) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """The loss on a detached copy of sample ``i``, and the head's tensor behind each leaf of that copy."""
        value, prepared = self._samples[i]
        originals, sources = iter(self._sources), {}

        def cut(piece: Tensor) -> Tensor:
            source = next(originals)
            if source.requires_grad:
                piece = widen(piece.detach()).requires_grad_()
                sources[piece] = source
            return piece

        score = self._loss(map_tensors(cut, value), prepared)
        self.scores.append(HeadLoss(score.loss.detach(), score.parts))
        return score.loss, sources

    def enter(self, i: int, source: Tensor, gradient: Tensor | None, *, is_head: bool) -> None:
        if gradient is not None and is_head and source in self._rows:
            self._rows[source][i : i + 1].add_(gradient)
        elif gradient is not None:
            self._shared[source][i] = gradient.to_dense() + self._shared[source].get(i, 0)

    def losses(self) -> Tensor:
        values = torch.stack([score.loss for score in self.scores])
        losses: Tensor = KnownGradient.apply(values, list(self._rows.values()), FIRST_ORDER, *self._rows)
        if self._shared:  # a node of its own: asking for these gradients then costs no pass over the heads
            stacks = [
                torch.stack([each[i] if i in each else widen(torch.zeros_like(source)) for i in range(len(values))])
                for source, each in self._shared.items()
            ]
            losses = losses + _ToShared.apply(values, stacks, *self._shared)
        return losses


class _ToShared(torch.autograd.Function):
    """Zeros ``(B,)`` that carry each sample's known gradient to tensors that all samples share."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, gradients: list[Tensor], *shared: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return torch.zeros_like(values)

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(torch.tensordot(factors.to(each.dtype), each, 1) for each in ctx.saved_tensors)
