"""What a network returns in place of a head's tensor."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import pytree
from .._errors import describe
from ._call import DeferredCall


def _empty_parameters(head: "Deferred") -> list[Tensor]:
    return [parameter[None][:0].clone() for parameter in call_of(head).parameters()]


# A dataclass and a pytree node, since that is where DDP and FSDP look for the tensors in a network's output.
@dataclass(init=False, eq=False, repr=False)
class Deferred:
    """A head that is ``function(*inputs)``, not yet computed. A network returns it in place of that tensor.

    The criterion computes, scores and frees each in turn, and computes it again in the backward pass, so memory does
    not grow with their number. Under cross-entropy or ``Distill``, the logits of an ``nn.Linear`` or of ``F.linear``
    are made a few rows at a time, and never whole. Losses and gradients are those of the tensor.

    Calling it gives the tensor, under the autocast in which it was made. Every call draws the same random numbers, and
    only the first changes buffers, such as BatchNorm's.

    Args:
        function: Any function or module that returns one tensor.
        *inputs: Its arguments, which must not be changed in place afterwards.

    >>> head = Deferred(torch.nn.Linear(8, 50_000), torch.zeros(2, 16, 8))
    >>> head.shape == head().shape == (2, 16, 50_000)
    True
    """

    _inputs: tuple[Any, ...] = field(init=False)
    _call: DeferredCall = field(init=False)
    # These show DDP's search for unused parameters that the function's will be used.
    _parameters: Any = field(init=False, default=cached_property(_empty_parameters))

    def __init__(self, function: Callable[..., Tensor], *inputs: Any) -> None:
        self._inputs, self._call = inputs, DeferredCall(function, inputs)
        if not callable(function) or not self._call.tensors:
            found = ", ".join(map(describe, (function, *inputs)))
            raise TypeError(
                f"Deferred takes a function and then its tensors, as in Deferred(head, x), but got {found}."
            )

    def __call__(self) -> Tensor:
        return self._call.run()

    def __repr__(self) -> str:
        return str(self._call)

    @property
    def shape(self) -> torch.Size:
        """The tensor's. Unless the function is a linear layer, or has run, this runs it."""
        if (shape := self._call.known_shape()) is not None:
            return shape
        with torch.no_grad():
            return self().shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def requires_grad(self) -> bool:
        return self._call.requires_grad


class Skipped(Deferred):
    """The head of a layer that this step left out. It keeps its place, so the other heads keep their weights."""

    def __init__(self) -> None:
        self._inputs, self._call = (), DeferredCall(torch.nn.Identity(), ())

    def __call__(self) -> Any:
        return None

    def __repr__(self) -> str:
        return "Skipped()"

    @property
    def shape(self) -> torch.Size:
        return self._call.shape or torch.Size(UNKNOWN_SHAPE)


HEAD_TYPES = (Tensor, Deferred)
UNKNOWN_SHAPE = (0, 0, 0)


def call_of(head: Deferred) -> DeferredCall:
    return head._call  # noqa: SLF001


def _flatten(head: Deferred) -> tuple[list[Any], DeferredCall]:
    call = call_of(head)
    call.require_unchanged()
    return list(call.inputs), call


def _unflatten(inputs: Any, call: DeferredCall) -> Deferred:
    head = Deferred.__new__(Deferred)
    vars(head).update(_inputs=tuple(inputs), _call=call.with_inputs(tuple(inputs)))
    return head


pytree.register_pytree_node(Deferred, _flatten, _unflatten)
