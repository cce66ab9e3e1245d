"""Run a torch kernel over a head: tile by tile, or band by band if it is scored at another size.

On a CPU, touching a fresh buffer the size of the logits costs more than all the arithmetic on it. So the forward
pass fills one such buffer, and the backward pass turns it into the gradient.
"""

import torch
from torch import Tensor

from ...supervision._rescale import Size
from .._targets import flat, sum_dtype
from ._bands import bands
from ._softmax import DenseSoftmax
from ._tiles import WHOLE, Kernel, Sums, Tile, is_small, tiles


def forward(kernel: Kernel, head: Tensor, size: Size, *, keep: bool) -> tuple[Sums, Tensor | None]:
    """The kernel's sums and, if it is asked for or free, a ``(B, C, N)`` buffer for :func:`backward`."""
    if head.shape[2:] != size:
        return _forward_enlarged(kernel, head, size, keep)
    head, total = flat(head), None
    if isinstance(kernel, DenseSoftmax) and is_small(head):
        return kernel.forward_small(head, sum_dtype(head))
    kept = _buffer(head) if keep else None
    for tile in tiles(head, head.shape[1]):
        sums = tile.cut(kernel).forward(tile(head), _buffer(tile(head)) if kept is None else tile(kept))
        if tile is WHOLE:
            return sums, kept
        total = _added(total, tile, sums, len(head))
    assert total is not None
    return (total,), kept


def backward(kernel: Kernel, head: Tensor, size: Size, slopes: Tensor, kept: Tensor | None) -> Tensor:
    """The head's gradient, in at least float32, from those of the sums ``(B, any, 1)``. It overwrites ``kept``."""
    if head.shape[2:] != size and slopes.shape[1] > 1:
        return _backward_enlarged(kernel, head, size, slopes)
    if kept is None:
        _, kept = forward(kernel, head, size, keep=True)
        assert kept is not None
    for tile in tiles(kept, kept.shape[1]) if slopes.shape[1] > 1 and not is_small(kept) else [WHOLE]:
        tile.cut(kernel).backward(tile(kept), tile(slopes))
    return kept.view_as(head)


def _forward_enlarged(kernel: Kernel, head: Tensor, size: Size, keep: bool) -> tuple[Sums, Tensor | None]:
    """A kernel of one sum knows its gradient already, but for a factor, so each band is made only once."""
    total = kept = None
    for band in bands(head, size):
        work = band.enlarge(head)
        sums = band.tile.cut(kernel).forward(flat(work), flat(work))
        total = _added(total, band.tile, sums, len(head))
        if keep and len(sums) == 1:
            kept = _buffer(head).zero_() if kept is None else kept
            band.send_back(work, kept)
    assert total is not None
    return (total,), None if kept is None else flat(kept)


def _backward_enlarged(kernel: Kernel, head: Tensor, size: Size, slopes: Tensor) -> Tensor:
    gradient = _buffer(head).zero_()
    for band in bands(head, size):
        work, part = band.enlarge(head), band.tile.cut(kernel)
        part.forward(flat(work), flat(work))
        part.backward(flat(work), band.tile(slopes))
        band.send_back(work, gradient)
    return gradient


def _added(total: Tensor | None, tile: Tile, sums: Sums, batch: int) -> Tensor:
    joined = sums[0] if len(sums) == 1 else torch.cat(sums, 1)
    if total is None:
        total = joined.new_zeros(batch, *joined.shape[1:])
    tile(total).add_(joined)
    return total


def _buffer(head: Tensor) -> Tensor:
    return torch.empty_like(head, dtype=sum_dtype(head), memory_format=torch.contiguous_format)
