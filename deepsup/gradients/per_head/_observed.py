"""Head gradients for a backward whose loss is the user's own mixture of a criterion's calls."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._autograd_nodes import GraphNode
from ...supervision._engine import Breakdown
from ._accumulator import probe


class ObservedBackward:
    """Probes each head before the backward, and learns from the backward itself what that head counted.

    So it sees each factor and sign, as in mixup or a critic's loss, and the ``gradient=`` and ``inputs=`` of the call.
    """

    def __init__(self, calls: list[tuple[Breakdown, GraphNode]], scale: Tensor) -> None:
        """``calls`` has each breakdown, with the node that made its total."""
        self._breakdowns, self._totals = [each for each, _ in calls], [node for _, node in calls]
        self._scale = scale
        self._vectors: dict[Any, list[dict[str, Tensor]]] = {}
        self._factors: dict[tuple[int, str | None], Tensor] = {}
        self._filled: set[Tensor] = set()
        self._hooks = ExitStack()

    def probe(self, key: Any, inputs: Sequence[Any]) -> None:
        weighted = (
            {name: loss * each.weights[name] for name, loss in each.losses.items()} for each in self._breakdowns
        )
        self._vectors[key] = [probe(losses, inputs, [self._scale]) for losses in weighted]
        for parameter in inputs:
            if isinstance(parameter, Tensor) and parameter.requires_grad:
                self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._filled.add))

    def watch(self) -> None:
        """Note each loss's factor in the coming backward. Call it after the last probe."""
        for i, breakdown in enumerate(self._breakdowns):
            if self._totals[i] is not None:
                self._hooks.enter_context(self._totals[i].register_prehook(partial(self._note_total, i)))
            for name, loss in breakdown.losses.items():
                if loss.requires_grad:
                    self._hooks.enter_context(loss.register_hook(partial(self._factors.__setitem__, (i, name))))

    def _note_total(self, call: int, gradients: tuple[Tensor, ...]) -> None:
        self._factors[call, None] = gradients[0]

    def stop(self) -> None:
        self._hooks.close()

    def vectors(self, key: Any, inputs: Sequence[Any]) -> dict[str, Tensor]:
        """Each head's share of what the backward added at ``inputs``; nothing if it added nothing there."""
        reached = [not isinstance(place, Tensor) or place in self._filled for place in inputs]
        shares: dict[str, Tensor] = {}
        for i, vectors in enumerate(self._vectors.get(key, ()) if any(reached) else ()):
            for name, vector in vectors.items():
                # Under per-sample norms the total goes round the heads' losses.
                own, weight = self._factors.get((i, name)), self._breakdowns[i].weights[name]
                factor = self._factors.get((i, None), 0.0) if own is None else own / (weight + (weight == 0))
                shares[name] = shares.get(name, 0) + vector * (factor / self._scale)
        if all(reached) or not shares:
            return shares
        sizes = torch.tensor([place.numel() * (1 + place.is_complex()) for place in inputs])
        mask = torch.tensor(reached).repeat_interleave(sizes).to(self._scale.device)
        return {name: vector * mask for name, vector in shares.items()}
