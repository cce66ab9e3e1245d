"""Extra backward passes that leave no trace."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from ..supervision._targets import widen


@contextmanager
def probing(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Afterwards the random state and the buffers are as they were.

    A backward pass may draw random numbers, and under activation checkpointing it runs BatchNorm again.
    """
    devices = [] if device.type == "cpu" else [device]
    with (
        values_kept(model.buffers()),
        torch.random.fork_rng(devices, device_type=device.type),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def values_kept(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Afterwards the tensors hold what they hold now."""
    # An expanded tensor, such as a coordinate grid, can't be written to by anyone.
    writable = [t for t in tensors if t.layout == torch.strided and 0 not in t.stride() and not t.is_inference()]
    copies = [tensor.detach().clone() for tensor in writable]
    try:
        yield
    finally:
        for tensor, saved in zip(writable, copies, strict=True):
            if tensor.shape == saved.shape:
                tensor.data.copy_(saved)  # through .data: a graph may have saved it, and checks its version
            else:
                tensor.data = saved


def norm_of(gradient: Tensor) -> Tensor:
    """The norm in at least float32, of a sparse gradient too, and of a sharded one over all its shards."""
    norm = torch.linalg.vector_norm(widen(gradient.coalesce().values() if gradient.is_sparse else gradient))
    return cast(Tensor, norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


def allow_second_backward() -> None:
    """Keep ``torch.compile`` from reusing saved activations, which a second backward would need."""
    import torch._functorch.config

    torch._functorch.config.donated_buffer = False
