"""Lists, tuples, dicts, named tuples and dataclasses, taken apart and put together alike."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ._errors import SupervisionError, describe
from .deferred._head import HEAD_TYPES, Deferred

DROP: Any = object()
"""In :func:`rebuild`, the value that removes an item."""


def is_listed(value: Any) -> bool:
    """Whether the container's items go by position, not by name."""
    return isinstance(value, list | tuple) and not hasattr(value, "_fields")


def is_list_of_one(value: Any) -> bool:
    """Whether it is one tensor, or one deferred head, in a list or tuple."""
    return is_listed(value) and len(value) == 1 and isinstance(value[0], HEAD_TYPES)


def items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's ``(key, item)`` pairs in order, or ``None`` for what is no container."""
    if isinstance(value, (list, tuple)):  # torch 2.9 can't compile `list | tuple`
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, Deferred)):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def rebuild(container: Any, items: list[tuple[Any, Any]]) -> Any:
    """A container of the same kind with these items. A dropped field of a record becomes ``None``."""
    kept = {key: item for key, item in items if item is not DROP}
    fields = {key: kept.get(key) for key, _ in items}
    if is_listed(container):
        return list(kept.values()) if isinstance(container, list) else tuple(kept.values())
    if isinstance(container, tuple):
        return type(container)(**fields)
    if dataclasses.is_dataclass(container) and isinstance(container, Mapping):  # a Hugging Face ModelOutput
        return type(container)(**kept)
    if isinstance(container, Mapping) and not isinstance(container, dict):
        return kept
    twin = copy.copy(container)
    if isinstance(twin, dict):
        twin.clear()
        twin.update(kept)
    else:
        for key, item in fields.items():
            object.__setattr__(twin, key, item)  # frozen dataclasses too
    return twin


def map_tensors(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """``value`` with ``function`` applied to each tensor, or other ``kind``, in it. Unchanged parts are not copied."""
    if isinstance(value, kind):
        return function(value)
    items = items_of(value) or []
    mapped = [(key, map_tensors(function, item, kind)) for key, item in items]
    if all(new is old for (_, new), (_, old) in zip(mapped, items, strict=True)):
        return value
    return rebuild(value, mapped)


def tensors_in(value: Any, kind: Any = Tensor) -> list[Tensor]:
    """The tensors in ``value``, in the order that :func:`map_tensors` visits them."""
    if isinstance(value, kind):
        return [value]
    return [tensor for _, item in items_of(value) or () for tensor in tensors_in(item, kind)]


def deferred_in(value: Any) -> list[Deferred]:
    return cast(list[Deferred], tensors_in(value, Deferred))


def computed(value: Any) -> Any:
    """``value`` with the tensor of each deferred head in its place."""
    return map_tensors(lambda head: head(), value, Deferred)


def classes_first(value: Any) -> Any:
    """``value`` with the last axis of each head as axis 1."""
    return map_tensors(lambda t: t.movedim(-1, 1) if t.ndim > 2 and t.is_floating_point() else t, value)


def widen(tensor: Tensor) -> Tensor:
    """Half precision as float32; all else as it is."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def bare(tensor: Tensor) -> Tensor:
    """The plain tensor of a subclass that only carries metadata, as MONAI's, which would follow every slice."""
    if type(tensor) is Tensor or torch.compiler.is_compiling() or not has_own_memory(tensor):
        return tensor
    return tensor.as_subclass(Tensor)


def has_own_memory(tensor: Tensor) -> bool:
    """False for a subclass that stands for other tensors, or for none."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_plain(value: Any) -> bool:
    """Whether a checkpoint that holds ``value`` still loads weights-only."""
    if type(value) in (list, tuple, dict):
        return all(is_plain(item) for _, item in items_of(value) or ())
    return value is None or type(value) in (bool, int, float, str, Tensor)


def as_arguments(inputs: Any) -> tuple[Any, ...]:
    """A tuple of inputs is several arguments of ``forward``. A named one, such as a PackedSequence, is one."""
    return inputs if type(inputs) is tuple else (inputs,)


def sample_count(head: Any) -> int:
    """The length of the batch axis, which every floating-point tensor in a container must have first."""
    tensors = [tensor for tensor in tensors_in(head) if tensor.ndim]
    counts = {len(tensor) for tensor in tensors if tensor.is_floating_point()}
    if len(counts) != 1 or 0 in counts:
        shapes = ", ".join(map(describe, tensors_in(head)))
        raise SupervisionError(
            f"scoring sample by sample needs one batch axis, first in every tensor, but got {shapes}. "
            "Move the batch axis to the front, or exclude what has none."
        )
    return counts.pop()


def split_head(head: Any) -> list[Any]:
    """``head[i:i+1]`` for each sample ``i``, of every tensor in a container."""
    count = sample_count(head)
    # One split, not an index per sample: the backward of each index would fill a whole batch of zeros.
    pieces = {id(tensor): tensor.split(1) for tensor in tensors_in(head) if tensor.shape[:1] == (count,)}

    def sample(index: int) -> Any:
        return map_tensors(lambda tensor: pieces[id(tensor)][index] if id(tensor) in pieces else tensor, head)

    return [sample(index) for index in range(count)]


def split_target(target: Any, count: int, *, unlisted: bool) -> list[Any]:
    """Each sample's part of a target or mask.

    A list with an item per sample gives ``target[i]`` if ``unlisted``, and else the batch of one ``[target[i]]``.
    """
    if isinstance(target, Tensor):
        if target.ndim == 0 or len(target) == 1:
            return [target] * count
        if len(target) == count:
            return list(target.split(1))
    elif isinstance(target, np.ndarray) and target.shape[:1] == (count,):
        return [target[i : i + 1] for i in range(count)]
    elif (items := items_of(target)) is None:
        fields = getattr(target, "__dict__", {}).values() if count > 1 else ()
        if any(isinstance(field, Tensor) and field.shape[:1] == (count,) for field in fields):
            raise SupervisionError(
                f"a {type(target).__name__} can't be cut by sample. Give target= a callable that takes its tensors out."
            )
        return [target] * count
    elif is_listed(target) and len(items) == count and (isinstance(target, list) or not _batched(target, count)):
        return [item if unlisted else [item] for _, item in items]
    elif not is_listed(target) or _batched(target, count):
        columns = [(key, split_target(item, count, unlisted=unlisted)) for key, item in items]
        return [rebuild(target, [(key, column[i]) for key, column in columns]) for i in range(count)]
    raise SupervisionError(
        f"the batch has {count} samples, but the target or mask has {len(target)}. "
        "Give a tensor with the batch axis first, or a list with one item per sample."
    )


def _batched(items: Any, count: int) -> bool:
    return len(items) > 0 and all(
        (isinstance(item, Tensor) and item.shape[:1] == (count,)) or (isinstance(item, list) and len(item) == count)
        for item in items
    )
