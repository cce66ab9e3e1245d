"""Each head's own gradient over one optimizer step: its norm, and its angle to the main head's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import shape_at
from ...supervision._errors import Warn
from ...supervision._nested import widen
from ...supervision._ranks import from_every_rank, sum_over_ranks, world_size
from ...supervision.planning._plan import Plan


class HeadGradients:
    """Adds up the batches of an accumulation window, then the ranks.

    Args:
        shared: Whether the gradients are taken at parameters, which all batches and ranks share, so that they add
            up as vectors. At an activation each has its own samples, so squares and dot products add up.
    """

    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._vectors: dict[str, Tensor] = {}
        self._products: dict[str, Tensor] = {}
        self._main: list[str] = []

    def add(self, vectors: dict[str, Tensor], main: list[str]) -> None:
        """One batch's gradients. That of ``main``, a list of their names, is the reference."""
        self._main = main
        if self._shared:
            self._vectors |= {name: self._vectors.get(name, 0) + vector for name, vector in vectors.items()}
        else:
            products = self._products_of(vectors)
            self._products |= {name: self._products.get(name, 0) + row for name, row in products.items()}

    def results(self, device: torch.device) -> tuple[dict[str, float], dict[str, float]]:
        """Norms and cosines of the gradients as averaged over ranks. A zero gradient has no cosine.

        Every rank calls this, whichever heads it has seen.
        """
        own = self._vectors if self._shared else self._products
        ranks = from_every_rank((self._main, {name: (values.shape, values.dtype) for name, values in own.items()}))
        self._main = next((main for main, _ in ranks if main), [])
        forms = {name: form for _, each in ranks for name, form in each.items()}
        sums = {
            name: sum_over_ranks(own[name] if name in own else torch.zeros(shape, dtype=dtype, device=device))
            for name, (shape, dtype) in sorted(forms.items())
        }
        rows = self._products_of(sums) if self._shared else sums
        norms, cosines = {}, {}
        for name, row in rows.items():
            square, dot, main_square = row.tolist()
            norms[name] = square**0.5 / world_size()
            if square * main_square > 0:
                cosines[name] = min(max(dot / (square * main_square) ** 0.5, -1.0), 1.0)
        return norms, cosines

    def _products_of(self, vectors: dict[str, Tensor]) -> dict[str, Tensor]:
        if not vectors:
            return {}
        zero = torch.zeros_like(next(iter(vectors.values())))
        main = sum((vectors[name] for name in self._main if name in vectors), zero)
        main_square = main.square().sum()
        return {name: torch.stack([v.square().sum(), (v * main).sum(), main_square]) for name, v in vectors.items()}


def probe(losses: dict[str, Tensor], inputs: Sequence[Any], scales: Sequence[Tensor | float]) -> dict[str, Tensor]:
    """Each loss's gradient, taken at the first of ``scales`` at which it is finite, to keep float16 in range."""
    vectors = {}
    for name in sorted(losses):  # under FSDP every rank must probe in the same order
        for i, scale in enumerate(scales, 1):
            vectors[name] = _gradient(losses[name] * scale, inputs) / scale
            if i == len(scales) or vectors[name].isfinite().all():
                break
    return vectors


def main_names(plan: Plan, who: str, warn: Warn) -> list[str]:
    """The entries whose gradient the others are compared with."""
    names = [] if plan.main is None else [entry.name for entry in plan.main_entries()]
    if not names:
        cause = "several heads tie for the main one" if plan.main is None else "no term scores the main head"
        warn(f"{who} gives no cosines, as {cause}. Set main=.")
    return names


def _gradient(loss: Tensor, inputs: Sequence[Any]) -> Tensor:
    """The gradient as one vector, with zeros where there is none, as for an image with no boxes."""
    trained = [place for place in inputs if not isinstance(place, Tensor) or place.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(trained)
    if loss.requires_grad and trained:
        found = torch.autograd.grad(loss, trained, retain_graph=True, allow_unused=True)
    gradients, pieces = dict(zip(map(id, trained), found, strict=True)), []
    for place in inputs:
        if (gradient := gradients.get(id(place))) is None:
            gradient = torch.zeros_like(place) if isinstance(place, Tensor) else loss.new_zeros(shape_at(place))
        gradient = widen(gradient.to_dense())
        pieces.append((torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient).flatten())
    return torch.cat(pieces)
