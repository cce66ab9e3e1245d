"""Sums and agreement over the ranks of a distributed run. With one process, all of it is free."""

import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch_private import timeout_of

T = TypeVar("T")

_alone = ContextVar("alone", default=False)
_host_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def world_size() -> int:
    """The number of ranks that work on this step together."""
    if not (dist.is_available() and dist.is_initialized()) or _alone.get():
        return 1
    return dist.get_world_size()


def works_alone() -> bool:
    """Whether this runs inside :func:`this_rank_only`."""
    return _alone.get()


def is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def sharing_ranks(head: Tensor) -> int:
    """The number of ranks that a loss on ``head`` normalises over: all in training, else 1."""
    return world_size() if head.requires_grad and torch.is_grad_enabled() else 1


@contextmanager
def this_rank_only() -> Iterator[None]:
    """Inside, nothing communicates: for work that the ranks do different amounts of."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def sum_over_ranks(values: Tensor) -> Tensor:
    """The element-wise sum over ranks, without a gradient. ``values`` is left as it was."""
    if world_size() == 1:
        return values.detach()
    total = values.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=_host_group() if total.is_cpu else None)
    return total


def mean_over_ranks(values: Tensor) -> Tensor:
    """The element-wise mean over ranks, without a gradient."""
    return sum_over_ranks(values) / world_size()


def from_every_rank(value: T) -> list[T]:
    """Each rank's picklable ``value``, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_host_group())
    return values


def ranks_agree(text: str) -> bool:
    """Whether every rank came with the same text. One small exchange between hosts; no device waits."""
    if world_size() == 1:
        return True
    digest = zlib.crc32(text.encode(errors="backslashreplace"))
    extremes = torch.tensor([digest, -digest], device="cpu")
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=_host_group())
    return bool(extremes.sum() == 0)


def _host_group() -> Any:
    """A group for CPU tensors: NCCL can't carry them, and reading a CUDA result would stall the GPU."""
    if "gloo" in dist.get_backend():
        return None
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout_of(dist.group.WORLD))
    return _host_groups[dist.group.WORLD]
