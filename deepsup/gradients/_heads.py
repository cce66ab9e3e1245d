"""Each head's own gradient over one optimizer step: its norm, and its angle to the main head's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..supervision._ranks import from_every_rank, sum_over_ranks, world_size
from ..supervision._targets import widen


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

    def add(self, losses: dict[str, Tensor], main: list[str], inputs: Sequence[Any], scale: Tensor | float) -> None:
        """Probe one batch's weighted ``losses``. The gradient of ``main``, a list of their names, is the reference."""
        self._main = from_every_rank(main)[0]
        vectors = {}
        for name in sorted(losses):  # under FSDP every rank must probe in the same order
            found: Sequence[Tensor | None] = [None] * len(inputs)  # as for an image with no boxes, on one rank
            if losses[name].requires_grad:
                found = torch.autograd.grad(losses[name] * scale, inputs, retain_graph=True, allow_unused=True)
            vectors[name] = _flatten(found, inputs, losses[name]) / scale
        if self._shared:
            self._vectors |= {name: self._vectors.get(name, 0) + vector for name, vector in vectors.items()}
        else:
            products = self._products_of(vectors)
            self._products |= {name: self._products.get(name, 0) + row for name, row in products.items()}

    def results(self) -> tuple[dict[str, float], dict[str, float]]:
        """Norms and cosines of the gradients as averaged over ranks. A zero gradient has no cosine."""
        if self._shared:
            rows = self._products_of({name: sum_over_ranks(v) for name, v in sorted(self._vectors.items())})
        else:
            rows = {name: sum_over_ranks(row) for name, row in sorted(self._products.items())}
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


def _flatten(gradients: Sequence[Tensor | None], inputs: Sequence[Any], like: Tensor) -> Tensor:
    pieces = []
    for gradient, place in zip(gradients, inputs, strict=True):
        if gradient is None:
            shape = place.shape if isinstance(place, Tensor) else place.node._input_metadata[place.output_nr].shape
            gradient = like.new_zeros(shape)
        gradient = widen(gradient.to_dense())
        pieces.append((torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient).flatten())
    return torch.cat(pieces)
