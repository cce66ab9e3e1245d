"""The parameters and FLOPs that each of a network's outputs depends on, from one ordinary forward pass."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ...supervision._nested import tensors_in


class Cost(NamedTuple):
    parameters: int
    flops: int


class CostTracker(TorchDispatchMode):
    """Inside, each piece of memory remembers the parameters and operations that it came from, as the bits of an int."""

    def __init__(self, network: nn.Module, counter: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counter, self._items = counter, list[Cost]()
        self._sources: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._stacked: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()
        for parameter in network.parameters():
            self._mark(parameter, self._new_item(Cost(parameter.numel(), 0)))

    def cost_of(self, heads: Iterable[tuple[Any, int | None]]) -> Cost:
        """The cost of these heads together, each with its index if it was cut from a stack. Shared work counts once."""
        bits = 0
        for head, index in heads:
            for memory in (tensor.untyped_storage() for tensor in tensors_in(head)):
                parts = self._stacked.get(memory, ())
                bits |= parts[index] if index is not None and index < len(parts) else self._sources.get(memory, 0)
        items = [item for place, item in enumerate(self._items) if bits >> place & 1]
        return Cost(sum(item.parameters for item in items), sum(item.flops for item in items))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self._counter.get_total_flops()
        result = func(*args, **(kwargs or {}))
        flops, name = self._counter.get_total_flops() - before, func.overloadpacket.__name__
        reads_shape_only = name.startswith("new_") or name.endswith("_like")
        parts = (
            [] if reads_shape_only else [self._sources.get(t.untyped_storage(), 0) for t in tensors_in((args, kwargs))]
        )
        parts = parts[:1] if name.endswith("_as") else parts  # of the other, type_as and the like read no value
        bits = self._new_item(Cost(0, flops)) if flops else 0
        for part in parts:
            bits |= part
        for tensor in tensors_in(result):
            self._mark(tensor, bits)
        if func in (torch.ops.aten.stack.default, torch.ops.aten.cat.default):
            self._stacked[result.untyped_storage()] = parts
        return result

    def _new_item(self, cost: Cost) -> int:
        self._items.append(cost)
        return 1 << len(self._items) - 1

    def _mark(self, tensor: Tensor, bits: int) -> None:
        memory = tensor.untyped_storage()
        self._sources[memory] = self._sources.get(memory, 0) | bits
