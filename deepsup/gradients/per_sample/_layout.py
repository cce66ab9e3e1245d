"""Which part of a tensor belongs to which sample."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """The samples lie along ``axis``, which is ``(outer, batch, inner)`` flattened.

    So ``(B, T, E)`` has ``Layout(0, 1, B, 1)``, ``(B·T, E)`` has ``Layout(0, 1, B, T)`` and ``(T·B, E)`` has
    ``Layout(0, T, B, 1)``.
    """

    axis: int
    outer: int
    batch: int
    inner: int

    @property
    def is_rows(self) -> bool:
        return (self.axis, self.outer, self.inner) == (0, 1, 1)

    def resized(self, shape: Sequence[int]) -> "Layout | None":
        """The layout of the same tensor in another step, as with longer sequences; ``None`` if that can't be told."""
        rows, rest = divmod(shape[self.axis], self.batch)
        if rest or rows == self.outer * self.inner:
            return None if rest else self
        if (self.outer == 1) == (self.inner == 1):
            return None
        return self._replace(inner=rows) if self.outer == 1 else self._replace(outer=rows)

    def split(self, tensor: Tensor) -> Tensor:
        """The tensor with a new first axis for the samples, each of which keeps its own part of ``axis``."""
        tensor = tensor.unflatten(self.axis, (self.outer, self.batch, self.inner))
        return tensor.movedim(self.axis + 1, 0).flatten(self.axis + 1, self.axis + 2)

    def only(self, sample: int, tensor: Tensor) -> Tensor:
        """The tensor with zeros for all other samples."""
        kept, sizes = torch.zeros_like(tensor), (self.outer, self.batch, self.inner)
        source, destination = (
            each.unflatten(self.axis, sizes).select(self.axis + 1, sample) for each in (tensor, kept)
        )
        destination.copy_(source)
        return kept
