"""Extra backward passes that leave no trace."""

from collections.abc import Iterator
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
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    devices = [] if device.type == "cpu" else [device]
    try:
        with (
            torch.random.fork_rng(devices, device_type=device.type),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    finally:
        for buffer, saved in buffers:
            buffer.data.copy_(saved)  # through .data: the graph has saved some of them, and checks their version


def norm_of(gradient: Tensor) -> Tensor:
    """The norm in at least float32, of a sparse gradient too, and of a sharded one over all its shards."""
    norm = torch.linalg.vector_norm(widen(gradient.coalesce().values() if gradient.is_sparse else gradient))
    return cast(Tensor, norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


def allow_second_backward() -> None:
    """Keep ``torch.compile`` from reusing saved activations, which a second backward would need."""
    import torch._functorch.config

    torch._functorch.config.donated_buffer = False
