"""All heads in eval mode, from a network that returns them only while its own ``training`` flag is set."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._random_state import random_state_kept
from ..supervision._errors import SupervisionError, listing
from ..supervision._tree import gather
from ._submodules import find_submodule

_TOLERANCE = 1e-4  # of the largest value: a GPU may sum in another order from call to call


@contextmanager
def all_heads(network: nn.Module, where: bool | str = True) -> Iterator[None]:
    """Inside, every layer is in eval mode, and only the network, or its submodule ``where``, has ``training`` set."""
    flagged = None if where is False else _flagged(network, where)
    modes = [(module, module.training) for module in network.modules()]
    try:
        for module, _ in modes:
            module.training = False
        if flagged is not None:
            flagged.training = True
        yield
    finally:
        for module, training in modes:
            module.training = training


def require_all_heads(network: nn.Module, where: bool | str, run: Callable[[], Any]) -> None:
    """Raise unless :func:`all_heads` brings the heads and changes nothing else. ``run`` returns the outputs."""
    with random_state_kept(), torch.no_grad():
        with all_heads(network, False):
            plain = list(gather(run()).values())
        with all_heads(network, where):
            first, second = (list(gather(run()).values()) for _ in range(2))
    name = type(_flagged(network, where)).__name__
    if len(first) < 2 and [head.shape for head in first] == [head.shape for head in plain]:
        raise SupervisionError(
            f"eval_heads={where!r} sets the training flag of {name}, but that brings no further head. Name the "
            f"submodule whose flag decides, eval_heads='<name>', such as one of "
            f"{listing(dict(network.named_children()))}. If the network has no side heads, or always returns them, "
            "leave eval_heads off."
        )
    fix = "Leave eval_heads off, and have forward return the heads in eval mode too."
    if len(first) != len(second) or not all(map(_agree, first, second)):
        raise SupervisionError(
            f"With eval_heads={where!r}, two calls of {name} on one input differ: its training flag also turns on "
            f"something random, such as F.dropout(x, training=self.training). {fix}"
        )
    twins = [[part for head in first for part in _parts_like(head, own)] for own in plain]
    kept = [any(_agree(own, part) for part in parts) for own, parts in zip(plain, twins, strict=True) if parts]
    if not kept or not all(kept):
        raise SupervisionError(
            f"With eval_heads={where!r}, no head of {name} equals its output in eval mode: its training flag also "
            f"changes the main head, as by a softmax in eval mode only. {fix}"
        )


def _flagged(network: nn.Module, where: bool | str) -> nn.Module:
    if not isinstance(where, str):
        return network
    return find_submodule(where, network, argument=f"eval_heads={where!r}", advice="Give True for the network itself.")


def _parts_like(head: Tensor, like: Tensor) -> list[Tensor]:
    """The head, or those of a stack, if they have that shape."""
    axes = [axis for axis in range(head.ndim) if head.shape[:axis] + head.shape[axis + 1 :] == like.shape]
    return [head] if head.shape == like.shape else [part for axis in axes for part in head.unbind(axis)]


def _agree(one: Tensor, other: Tensor) -> bool:
    scale = float(one.nan_to_num(0, 0, 0).abs().max()) if one.numel() else 0
    return one.shape == other.shape and torch.allclose(one, other.to(one.dtype), 0, _TOLERANCE * scale, equal_nan=True)
