"""A network's outputs: their items by path, and what sliding windows make of those that can't be blended."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deepsup import SupervisionError

Address = tuple[Any, ...]

_READ_NO_VALUES = ("__get__", "__len__", "dim", "size", "numel", "is_floating_point", "is_complex", "new_zeros")


def map_items(function: Callable[[Address, Any], Any], value: Any, path: Address = ()) -> Any:
    """Containers of the same kinds as in ``value``, with ``function(path, item)`` in the place of each item."""
    if isinstance(value, list | tuple):
        keys = getattr(value, "_fields", range(len(value)))
        items = [map_items(function, item, (*path, key)) for key, item in zip(keys, value, strict=True)]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in value.items():
            mapping[key] = map_items(function, item, (*path, key))
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            item = map_items(function, getattr(value, field.name, None), (*path, field.name))
            object.__setattr__(record, field.name, item)  # it may be frozen
        return record
    return function(path, value)


def items_by_path(outputs: Any) -> dict[Address, Any]:
    items: dict[Address, Any] = {}
    map_items(items.setdefault, outputs)
    return items


def name_of(path: Address) -> str:
    return f"output {'/'.join(map(str, path))!r}" if path else "output"


class Undefined(Tensor):
    """An output that has no value under windows. It raises only when read, so one that nothing scores does no harm."""

    message: str

    @classmethod
    def like(cls, tensor: Tensor, path: Address, reason: str) -> "Undefined":
        stand_in = tensor.new_full((), torch.nan if tensor.is_floating_point() else 0).expand(tensor.shape)
        undefined = stand_in.as_subclass(cls)
        undefined.message = (
            f"Sliding windows can't give the network's {name_of(path)} for the whole input: {reason}. Set "
            "module.window=null to take each case whole, or return None in its place in eval mode."
        )
        return undefined

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Undefined({self.message!r})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        undefined = next(item for item in items_by_path((args, kwargs)).values() if isinstance(item, cls))
        if func.__name__ in _READ_NO_VALUES:
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            if not isinstance(result, Tensor):
                return result
            if func.__name__ == "new_zeros":
                return result.as_subclass(Tensor)
        raise SupervisionError(undefined.message)


class Constant:
    """An output that is no map, such as class logits or ``None``. It is kept if all windows of a sample agree on it.

    Args:
        first: The output for the first ``count`` windows.
    """

    def __init__(self, path: Address, first: Any, count: int, samples: int) -> None:
        self._path, self._first, self._samples = path, first, samples
        self._by_sample = isinstance(first, Tensor) and first.shape[:1] == (count,)
        self._values: dict[int, Tensor] = {}
        self._differs: Tensor | bool = False  # stays on the device until the last window is done

    def add(self, value: Any, windows: Sequence[Sequence[int]]) -> None:
        """Compare the output for ``windows``, each of which begins with its sample, with the earlier ones."""
        if not isinstance(self._first, Tensor):
            is_plain = isinstance(value, str | int | float) and type(value) is type(self._first)
            self._differs |= not (value is self._first or (is_plain and value == self._first))
            return
        shape = (len(windows), *self._first.shape[1:]) if self._by_sample else self._first.shape
        if not isinstance(value, Tensor) or value.shape != shape:
            self._differs = True
            return
        rows = zip((window[0] for window in windows), value, strict=True) if self._by_sample else [(0, value)]
        for sample, row in rows:
            self._differs = (self._values.setdefault(sample, row) != row).any() | self._differs

    def result(self) -> Any:
        if not isinstance(self._first, Tensor):
            return None if self._differs else self._first
        if not self._differs:
            return torch.stack([self._values[i] for i in range(self._samples)]) if self._by_sample else self._first
        like = self._first[:1].expand(self._samples, *self._first.shape[1:]) if self._by_sample else self._first
        return Undefined.like(like, self._path, "it is no map (B, C, *S), and differs from window to window")
