"""Extra backward passes that leave no trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .._autograd_nodes import GraphNode
from .._lightning_private import allowed_by_fabric
from .._preserve import buffers_kept, values_kept
from .._torch_private import hidden_from_ddp
from ..supervision._nested import widen

T = TypeVar("T")


@contextmanager
def probing(model: nn.Module | None, device: torch.device, nodes: list[GraphNode]) -> Iterator[None]:
    """Allow extra backward passes through ``nodes``. Afterwards the random state and the buffers are as they were.

    A backward pass may draw random numbers, and under activation checkpointing it runs BatchNorm again. Without the
    ``model``, the buffers kept are those of the layers that do run.
    """
    devices = [] if device.type == "cpu" else [device]
    with (
        buffers_kept() if model is None else values_kept(model.buffers()),
        torch.random.fork_rng(devices, device_type=device.type),
        torch.autocast(device.type, enabled=False),
        hidden_from_ddp(nodes),
        allowed_by_fabric(),
    ):
        yield


def in_own_backward(read: Callable[[], T]) -> T:
    """Call a function that reads saved tensors. Activation checkpointing gives each out once for each backward pass."""
    results, leaf = [], torch.empty((), device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: results.append(read()))
    torch.autograd.grad(leaf, leaf, torch.empty_like(leaf))
    return results.pop()


def norm_of(gradient: Tensor) -> Tensor:
    """The norm in at least float32, of a sparse gradient too, and of a sharded one over all its shards."""
    norm = torch.linalg.vector_norm(widen(gradient.coalesce().values() if gradient.is_sparse else gradient))
    return cast(Tensor, norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


class PassingHook:
    """A forward hook that is on a model for a while. In a copy or a pickle made meanwhile, it does nothing."""

    def __init__(self, hook: Callable[..., Any] | None = None) -> None:
        self._hook = hook

    def __call__(self, *arguments: Any) -> Any:
        return None if self._hook is None else self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return PassingHook, ()
