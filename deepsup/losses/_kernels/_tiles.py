"""The per-pixel half of a loss in torch's operations, and the tiles that it works on."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Sums = tuple[Tensor, ...]
"""Sums over the pixels of each sample, ``(B, any, 1)``. The last is that of the pixels' own losses."""

_CPU_TILE = 2**19  # elements for each thread: a tile's temporaries stay in the cache
_DEVICE_TILE = 2**25  # few launches, yet no temporary beyond 128 MiB
_CPU_SMALL = 2**15


class Kernel(Protocol):
    """A named tuple of what the target gives, and the maths on a ``(B, C, N)`` head."""

    def __iter__(self) -> Iterator[Any]: ...

    def formula(self, head: Tensor) -> Sums:
        """The sums, written so that autograd, ``torch.func`` and the compiler can follow."""

    def forward(self, head: Tensor, work: Tensor) -> Sums:
        """The same, without a graph. Leaves in ``work``, which may be ``head``, what ``backward`` needs."""

    def backward(self, work: Tensor, slopes: Tensor) -> None:
        """Turn ``work`` into the head's gradient, given those of the sums. With one sum, this only scales."""


class Tile(NamedTuple):
    """Some samples and pixels of a head, with all its channels."""

    samples: slice
    pixels: slice

    def __call__(self, tensor: Tensor) -> Tensor:
        """This tile's view of a ``(B, any, N)`` tensor, or of a ``(B, any, 1)`` one."""
        if self is WHOLE:
            return tensor
        return tensor[self.samples] if tensor.shape[2] == 1 else tensor[self.samples, :, self.pixels]

    def cut(self, kernel: Any) -> Any:
        """A named tuple with this tile of each of its tensors. Those of the classes, ``(C, 1)``, stay whole."""
        if self is WHOLE:
            return kernel
        return type(kernel)(*(self(part) if isinstance(part, Tensor) and part.ndim == 3 else part for part in kernel))


WHOLE = Tile(slice(None), slice(None))


def is_small(head: Tensor) -> bool:
    """Whether a CPU spends more on starting an operation on this head than on running it."""
    return head.is_cpu and head.numel() <= _CPU_SMALL


def tiles(tensor: Tensor, channels: int) -> list[Tile]:
    """Cover a head that has the samples and pixels of this ``(B, any, N)`` tensor with tiles of about one size."""
    batch, _, pixels = tensor.shape
    size = _CPU_TILE * torch.get_num_threads() if tensor.is_cpu else _DEVICE_TILE
    if channels == 1:
        size //= 2  # what is kept for each pixel is then as large as the tile itself
    if batch * channels * pixels <= size:
        return [WHOLE]
    rows = max(1, size // (channels * pixels))
    width = 64 * math.ceil(pixels / math.ceil(channels * pixels / size) / 64)
    return [
        Tile(slice(row, row + rows), slice(start, start + width))
        for row in range(0, batch, rows)
        for start in range(0, pixels, width)
    ]


def staged(head: Tensor, work: Tensor) -> Tensor:
    """The head, copied to ``work`` if it is in half precision or channels-last."""
    return head if head.dtype == work.dtype and head.stride(2) == 1 else work.copy_(head)


def dice_slopes(slopes: Tensor) -> tuple[Tensor, ...]:
    """The gradients of Σ w·p·t and Σ w·p, for each class, and that of the cross-entropy."""
    classes = slopes.shape[1] // 2
    return slopes.split_with_sizes([classes, classes, 1], 1)


def by_class(values: Tensor) -> Tensor:
    return values.sum(2, keepdim=True)


def by_sample(values: Tensor) -> Tensor:
    return values.sum((1, 2), keepdim=True)


def times(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * weight


def times_(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values.mul_(weight)
