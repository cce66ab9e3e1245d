"""Sums and agreement over the ranks of a distributed run. With one process, all of it is free."""

import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch_private import timeout_of
from ._errors import SupervisionError, describe

T = TypeVar("T")

_alone = ContextVar("alone", default=False)
_exchange: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("exchange", default=None)
_groups: list[Any] = []  # the last one holds; no ContextVar, which autograd's threads would not see
_host_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def world_size() -> int:
    """The number of ranks that work on this step together."""
    if not (dist.is_available() and dist.is_initialized()) or _alone.get():
        return 1
    return dist.get_world_size(_subgroup())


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


@contextmanager
def over_ranks(group: "dist.ProcessGroup") -> Iterator[None]:
    """Inside, losses and gradient statistics span the ranks of ``group``, and no other rank takes part.

    For a loop of your own in which DDP averages gradients over a sub-group. Put the whole step inside::

        with deepsup.over_ranks(model.process_group):
            criterion(model(images), labels).backward()

    ``DeepSupervisionModule`` takes the group from its Trainer's strategy.

    Raises:
        SupervisionError: If ``group`` is no process group that this rank belongs to.
    """
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise SupervisionError(
            f"over_ranks needs a process group that this rank belongs to, but got {describe(group)}. "
            "Pass the process_group of your DistributedDataParallel."
        )
    _groups.append(group)
    try:
        yield
    finally:
        _groups.pop()


@contextmanager
def exchanges_kept(totals: list[Tensor]) -> Iterator[None]:
    """Inside, sums over ranks are noted in ``totals``; or if it has some, read from there, with no other rank."""
    noted = iter(totals.copy())

    def exchange(values: Tensor) -> Tensor:
        if (total := next(noted, None)) is None:
            totals.append(total := _all_reduce(values))
        return total.clone()

    token = _exchange.set(exchange)
    try:
        yield
    finally:
        _exchange.reset(token)


def sum_over_ranks(values: Tensor) -> Tensor:
    """The element-wise sum over ranks, without a gradient. ``values`` is left as it was."""
    return values.detach() if world_size() == 1 else (_exchange.get() or _all_reduce)(values)


def _all_reduce(values: Tensor) -> Tensor:
    total = values.detach().clone(memory_format=torch.contiguous_format)
    if total.is_cpu and _needs_pickles():
        return torch.stack(from_every_rank(total)).sum(0, dtype=total.dtype)
    dist.all_reduce(total, group=_host_group() if total.is_cpu else _subgroup())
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
    """Whether every rank has the same text. One small exchange between hosts; no device waits."""
    if world_size() == 1:
        return True
    digest = zlib.crc32(text.encode(errors="backslashreplace"))
    if _needs_pickles():
        return len(set(from_every_rank(digest))) == 1
    extremes = torch.tensor([digest, -digest], device="cpu")
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=_host_group())
    return bool(extremes.sum() == 0)


def _subgroup() -> Any:
    """The group of :func:`over_ranks`, or ``None`` for all ranks."""
    return _groups[-1] if _groups and _groups[-1] is not dist.group.WORLD else None


def _needs_pickles() -> bool:
    """Whether CPU tensors can't travel as they are. A sub-group gets no gloo twin, which all ranks must make."""
    return _subgroup() is not None and "gloo" not in dist.get_backend(_subgroup())


def _host_group() -> Any:
    """A group for CPU tensors: NCCL can't carry them, and reading a CUDA result would stall the GPU."""
    if _subgroup() is not None or "gloo" in dist.get_backend():
        return _subgroup()
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout_of(dist.group.WORLD))
    return _host_groups[dist.group.WORLD]
