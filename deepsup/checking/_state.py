"""Leaving a model, and the random generators, as they were."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class RandomState:
    python: Any
    numpy: Any
    cpu: Tensor
    cuda: list[Tensor]

    @classmethod
    def now(cls) -> "RandomState":
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.cuda:
            torch.cuda.set_rng_state_all(self.cuda)


@contextmanager
def preserved(*roots: nn.Module) -> Iterator[None]:
    """Restores weights, gradients, buffers, modes, other attributes and the random state.

    In place, not by working on a copy: many networks can't be deep-copied once they have run.
    """
    modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
    attributes = [dict(vars(module)) for module in modules]
    values = [value for each in attributes for value in each.values()]
    contents = [(value, copy.copy(value)) for value in values if isinstance(value, list | dict | set)]
    held = [*values, *(t for module in modules for t in (*module._parameters.values(), *module._buffers.values()))]
    tensors = dict.fromkeys(t for t in held if isinstance(t, Tensor) and not nn.parameter.is_lazy(t))
    copies = [(t, t.detach().clone(), t.grad if t.is_leaf else None, t.requires_grad) for t in tensors]
    state = RandomState.now()
    try:
        for tensor in tensors:
            if tensor.is_leaf:
                tensor.grad = None
        yield
    finally:
        for tensor, value, gradient, required in copies:
            tensor.data.copy_(value)  # through .data, so that a graph that saved it stays valid
            if tensor.requires_grad and not required:  # updated in place from the graph, as a running mean is
                tensor.detach_()
            if tensor.is_leaf:
                tensor.grad = gradient
        for container, before in contents:
            container.clear()
            container.extend(before) if isinstance(container, list) else container.update(before)
        for module, before in zip(modules, attributes, strict=True):
            vars(module).clear()
            vars(module).update(before)
        state.restore()
