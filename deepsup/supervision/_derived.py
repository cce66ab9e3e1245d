"""A target that a callable makes, and what it makes it from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._random_state import random_state_kept
from ._nested import computed, map_tensors, tensors_in
from .deferred._head import HEAD_TYPES, Deferred, call_of

# These take no more from a head than its shape, dtype and device.
_FORM_ONLY = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point", "is_contiguous", "to"}


class Reads(NamedTuple):
    """The tensors whose values a callable reads, by their places in ``tensors_in``.

    Attributes:
        returns: The one of the targets that it returns unchanged, if it does.
    """

    outputs: frozenset[int]
    targets: frozenset[int]
    returns: int | None = None


class Derived:
    """A callable ``(outputs, targets)``. Two that wrap the same one are equal, and share a result."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.function = function
        self._reads: dict[bool, Reads] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Derived) and other.function is self.function

    def __hash__(self) -> int:
        return id(self.function)

    def __call__(self, outputs: Any, targets: Any) -> Any:
        with torch.no_grad():
            return map_tensors(Tensor.detach, computed(self.function(outputs, targets)))

    def reads(self, outputs: Any, targets: Any, *, training: bool) -> Reads:
        """One extra call shows it. The answer is kept, for training and for eval mode apart."""
        if training not in self._reads:
            labels = {id(tensor): i for i, tensor in enumerate(tensors_in(targets))}
            # A network may hand its labels through, and those are no teacher.
            heads = enumerate(tensors_in(outputs, HEAD_TYPES))
            own = {id(tensor): i for i, head in heads for tensor in _behind(head) if id(tensor) not in labels}
            try:
                with random_state_kept(), torch.no_grad(), _Watch() as watch:
                    result = computed(self.function(outputs, targets))
            except Exception:
                return Reads(frozenset(own.values()), frozenset())  # if its term is scored, the error comes there
            seen = watch.seen | set(map(id, tensors_in(result)))
            of_outputs, of_targets = (frozenset(ids[i] for i in seen & ids.keys()) for ids in (own, labels))
            self._reads[training] = Reads(of_outputs, of_targets, labels.get(id(result)))
        return self._reads[training]


def _behind(head: Tensor | Deferred) -> list[Tensor]:
    """The tensors that are read when the head is."""
    tensors = call_of(head).tensors if isinstance(head, Deferred) else [head]
    return [tensor for tensor in tensors if tensor is head or not isinstance(tensor, nn.Parameter)]


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, read = getattr(func, "__name__", ""), [args, kwargs]
        if name.startswith("new_") or name.endswith("_like"):
            read = []
        elif name in _FORM_ONLY or name.endswith("_as"):
            read = [args[:1]] if isinstance(result, Tensor) else []
        self.seen.update(map(id, tensors_in(read)))
        return result
