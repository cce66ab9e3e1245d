"""Leaving a model, and the random generators, as they were."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ._random_state import RandomState, random_state, random_state_kept, set_random_state


@contextmanager
def values_kept(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Afterwards the tensors hold what they hold now."""
    writable = _writable(tensors)
    copies = [tensor.detach().clone() for tensor in writable]
    try:
        yield
    finally:
        for tensor, saved in zip(writable, copies, strict=True):
            if tensor.shape == saved.shape:
                tensor.data.copy_(saved)  # through .data: a graph may have saved it, and checks its version
            else:
                tensor.data = saved


@contextmanager
def buffers_kept() -> Iterator[None]:
    """Afterwards every module that was called inside has the buffers that it had before."""
    with ExitStack() as stack:

        def keep(module: nn.Module, _: Any) -> None:
            stack.enter_context(values_kept(module.buffers(recurse=False)))

        with nn.modules.module.register_module_forward_pre_hook(keep):
            yield


class Repeatable:
    """Lets a function run again as it did at first, and without a trace: the same random numbers and buffers."""

    def __init__(self, function: object) -> None:
        self._buffers = _writable(function.buffers()) if isinstance(function, nn.Module) else None
        self._first: tuple[RandomState, list[Tensor]] | None = None

    @contextmanager
    def run(self) -> Iterator[None]:
        if self._first is None:
            self._first = random_state(), [buffer.detach().clone() for buffer in self._buffers or ()]
            yield
            return
        state, values = self._first
        with random_state_kept(), buffers_kept() if self._buffers is None else values_kept(self._buffers):
            set_random_state(state)
            for buffer, value in zip(self._buffers or (), values, strict=True):
                buffer.data.copy_(value)
            yield


@contextmanager
def preserved(*roots: nn.Module, weights: bool = True) -> Iterator[None]:
    """Restores weights, gradients, buffers, modes, other attributes and the random state.

    In place, not by working on a copy: many networks can't be deep-copied once they have run. Without
    ``weights``, the parameters' values are taken to stay, and are not copied.
    """
    modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
    modes = [module.training for module in modules]
    # A lazy module becomes another class in its first call, and stays that.
    settled = [module for module in modules if not any(map(nn.parameter.is_lazy, _own_tensors(module)))]
    attributes = [dict(vars(module)) for module in settled]
    values = [value for each in attributes for value in each.values()]
    contents = [(value, copy.copy(value)) for value in values if isinstance(value, list | dict | set)]
    held = [*values, *(tensor for module in settled for tensor in _own_tensors(module))]
    tensors = dict.fromkeys(tensor for tensor in held if isinstance(tensor, Tensor))
    leaves = [(tensor, tensor.grad, tensor.requires_grad) for tensor in tensors if tensor.is_leaf]
    try:
        for tensor, _, _ in leaves:
            tensor.grad = None
        with random_state_kept(), values_kept(t for t in tensors if weights or not isinstance(t, nn.Parameter)):
            yield
    finally:
        for tensor, gradient, required in leaves:
            if tensor.requires_grad and not required:  # updated in place from the graph, as a running mean is
                tensor.detach_()
            tensor.grad = gradient
        for container, before in contents:
            container.clear()
            container.extend(before) if isinstance(container, list) else container.update(before)
        for module, before in zip(settled, attributes, strict=True):
            vars(module).clear()
            vars(module).update(before)
        for module, training in zip(modules, modes, strict=True):
            module.training = training


def _writable(tensors: Iterable[Tensor]) -> list[Tensor]:
    """An expanded tensor, such as a coordinate grid, can't be written to by anyone."""
    return [t for t in tensors if t.layout == torch.strided and 0 not in t.stride() and not t.is_inference()]


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
