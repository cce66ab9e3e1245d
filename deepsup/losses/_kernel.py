"""Run the per-pixel half of a loss: by its tuned path where that is right, else by its formula.

On a CPU, touching a fresh buffer the size of the logits costs more than all the arithmetic on it. So a
kernel fills one such buffer going forward, tile by tile, and turns it into the gradient going back.
"""

import math
from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .._torch_private import in_func_transform, is_batched_gradient
from ._targets import flat, sum_dtype

Cut = TypeVar("Cut", Tensor, Tensor | None)

_CPU_TILE = 2**19  # elements for each thread: a tile's temporaries stay in the cache
_DEVICE_TILE = 2**24  # few launches, yet temporaries that are small beside a large head


class Kernel(Protocol):
    """A named tuple of what the target gives (tensors or ``None``), and the maths on a ``(B, C, N)`` head."""

    def __iter__(self) -> Iterator[Tensor | None]: ...

    def formula(self, head: Tensor) -> tuple[Tensor, ...]:
        """The sums over pixels, written so that autograd, ``torch.func`` and the compiler can follow."""

    def forward(self, head: Tensor, work: Tensor) -> tuple[Tensor, ...]:
        """The same sums, without a graph. Leaves in ``work`` what ``backward`` needs."""

    def backward(self, work: Tensor, grads: tuple[Tensor, ...]) -> None:
        """Turn ``work`` into the head's gradient, given those of the sums."""


def pixel_sums(kernel: Kernel, head: Tensor) -> tuple[Tensor, ...]:
    """The kernel's sums for a ``(B, C, *S)`` head, in at least float32 and differentiable."""
    if needs_formula(kernel):
        return kernel.formula(flat(head).to(sum_dtype(head)))
    sums: tuple[Tensor, ...] = _Tuned.apply(head, kernel)
    return sums


def needs_formula(kernel: Kernel) -> bool:
    """Whether the compiler or ``torch.func`` is tracing, or the target itself wants a gradient."""
    traced = torch.compiler.is_compiling() or in_func_transform()
    return traced or any(part is not None and part.requires_grad for part in kernel)


class _Tuned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Tensor, kernel: Kernel) -> tuple[Tensor, ...]:
        ctx.save_for_backward(head, *kernel)
        ctx.kind, ctx.work = type(kernel), _buffer(head)
        return kernel.forward(flat(head), flat(ctx.work))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        head, *parts = ctx.saved_tensors
        kernel, work, ctx.work = ctx.kind(*parts), ctx.work, None
        if torch.is_grad_enabled() or _batched(grads):
            return _by_formula(kernel, head, grads), None
        if work is None:  # an earlier backward through this graph spent it
            work = _buffer(head)
            kernel.forward(flat(head), flat(work))
        kernel.backward(flat(work), grads)
        return work, None


def _buffer(head: Tensor) -> Tensor:
    return head.new_empty(head.shape, dtype=sum_dtype(head))


def _batched(grads: tuple[Tensor, ...]) -> bool:
    """Whether this backward runs under ``vmap`` or ``is_grads_batched``, where one buffer can't serve."""
    return in_func_transform() or any(map(is_batched_gradient, grads))


def _by_formula(kernel: Kernel, head: Tensor, grads: tuple[Tensor, ...]) -> Tensor:
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        head = head.to(sum_dtype(head))
        sums = kernel.formula(flat(head))
    return torch.autograd.grad(sums, head, grads, create_graph=again)[0]


class Tile:
    """Some samples and pixels of a head, with all its channels."""

    def __init__(self, samples: slice | None, pixels: slice) -> None:
        self._samples, self._pixels = samples, pixels

    def __call__(self, tensor: Cut) -> Cut:
        """This tile's view of a ``(B, any, N)`` tensor, or of a ``(B, any, 1)`` one."""
        if tensor is None or self._samples is None:
            return tensor
        return tensor[self._samples] if tensor.shape[2] == 1 else tensor[self._samples, :, self._pixels]

    def load(self, head: Tensor, work: Tensor) -> Tensor:
        """This tile of the head, staged in ``work`` if it is in half precision or channels-last."""
        if head.dtype == work.dtype and head.stride(2) == 1:
            return self(head)
        return self(work).copy_(self(head))


def tiles(head: Tensor) -> list[Tile]:
    """Cover a ``(B, C, N)`` head with tiles of about one size."""
    batch, channels, pixels = head.shape
    size = _CPU_TILE * torch.get_num_threads() if head.is_cpu else _DEVICE_TILE
    if channels == 1:
        size //= 2  # what is kept for each pixel is then as large as the tile itself
    if head.numel() <= size:
        return [Tile(None, slice(None))] if head.numel() else []
    rows = max(1, size // (channels * pixels))
    width = 64 * math.ceil(pixels / math.ceil(channels * pixels / size) / 64)
    return [
        Tile(slice(row, row + rows), slice(start, start + width))
        for row in range(0, batch, rows)
        for start in range(0, pixels, width)
    ]


def times(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * weight


def times_(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values.mul_(weight)
