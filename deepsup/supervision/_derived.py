"""A target that a callable makes, and whether it makes it from the network's own outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._nested import map_tensors, tensors_in

# These take no more from a head than its shape, dtype and device.
_FORM_ONLY = {
    "__get__",
    "__len__",
    "size",
    "dim",
    "numel",
    "is_floating_point",
    "type_as",
    "expand_as",
    "view_as",
    "to",
}


class Derived:
    """A callable ``(outputs, targets)``. Two that wrap the same one are equal, and share a result."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.function = function
        self._is_teacher: bool | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Derived) and other.function is self.function

    def __hash__(self) -> int:
        return id(self.function)

    def __call__(self, outputs: Any, targets: Any) -> Any:
        with torch.no_grad():
            return map_tensors(Tensor.detach, self.function(outputs, targets))

    def is_teacher(self, outputs: Any, targets: Any) -> bool:
        """Whether it reads the values of ``outputs``. One call shows that, and the answer is kept."""
        if self._is_teacher is None:
            # A network may hand its labels through, and those are no teacher.
            own = {id(t) for t in tensors_in(outputs)} - {id(t) for t in tensors_in(targets)}
            try:
                with _Watch(own) as watch:
                    self(outputs, targets)
            except Exception:
                return True  # if its term is scored, the error comes again there
            self._is_teacher = watch.saw_a_read
        return self._is_teacher


class _Watch(TorchFunctionMode):
    def __init__(self, watched: set[int]) -> None:
        super().__init__()
        self._watched = watched
        self.saw_a_read = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, read = getattr(func, "__name__", ""), [args, kwargs]
        if name.startswith("new_") or name.endswith("_like"):
            read = []
        elif name in _FORM_ONLY:
            read = [args[:1]] if isinstance(result, Tensor) else []
        self.saw_a_read |= any(id(tensor) in self._watched for tensor in tensors_in(read))
        return result
