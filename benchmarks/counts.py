"""What Dice + CE would launch and move on a GPU, counted on ``meta`` tensors. A count is not a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .measure import OURS, Bench, ratio, table
from .work import dice

_FUSED, _START = "deepsup.losses._kernels._fused", "deepsup.losses._kernels._launch._start"
_FREE = ("empty", "empty_like", "empty_strided", "new_empty", "detach", "_unsafe_view")


class Count(TorchDispatchMode):
    """Each operation but a view or an allocation is one launch. It reads each input and writes each output once."""

    launches = moved = 0

    def add(self, *tensors: Any) -> None:
        self.launches += 1
        self.moved += sum(_bytes(leaf) for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not (func.is_view or name in _FREE):
            inputs = [args, [value for key, value in (kwargs or {}).items() if key != "out"]]
            self.add([] if name.startswith("new_") or name.endswith("_like") else inputs, result)
        return result


def triton_on_meta() -> AbstractContextManager[Any]:
    """The losses send ``meta`` heads to Triton's kernels, without first comparing those with the torch path."""
    return mock.patch.multiple(
        _FUSED,
        _is_on_gpu=lambda head: head.is_meta,
        _trusted=set(),
        _failed=set(),
        _compare=mock.DEFAULT,
        _synthetic=lambda *given: given,
    )


def count(run: Callable[[], object], *, triton: bool = False) -> Count:
    """With ``triton``, the kernels are not run, but counted by the same rule."""
    counted = Count()  # type: ignore[no-untyped-call]
    with ExitStack() as stack:
        if triton:
            stack.enter_context(triton_on_meta())
            stack.enter_context(mock.patch(_START, lambda *_, **arguments: counted.add(arguments)))
        with counted:
            run()
    return counted


def counts(classes: int, size: tuple[int, ...] = (96, 96, 96)) -> tuple[str, dict[str, Count]]:
    work = dice(Bench(torch.device("meta"), quick=False), 2, classes, size)
    runs = work.unchecked_runs()
    found = {"nnU-Net": count(runs["nnU-Net"]), "torch path": count(runs[OURS])}
    if find_spec("triton"):
        found["Triton"] = count(runs[OURS], triton=True)
    return work.title, found


def tables(bench: Bench) -> Iterator[str]:
    rows = []
    for title, found in map(counts, (3, 14)):
        peer = found["nnU-Net"]
        for name, own in found.items():
            against = [ratio(own.launches, peer.launches), ratio(own.moved, peer.moved)]
            rows.append([title, name, str(own.launches), f"{own.moved / 1e9:.2f}", *against])
    columns = "work", "loss", "launches", "GB moved", "launches, against nnU-Net", "bytes, against nnU-Net"
    yield table("Counts, forward and backward", columns, rows)


def _bytes(tensor: Tensor) -> int:
    """What is expanded is read once."""
    lengths = [length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(lengths).numel() * tensor.element_size()
