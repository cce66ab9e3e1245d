"""A call that is put off, and that gives the same tensor whenever it is made."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._preserve import Repeatable
from ..._torch_private import calls_forward_alone, pytree, version_of
from .._errors import SupervisionError, describe

_PLAIN = (Tensor, nn.Parameter)  # a subclass may be sharded or quantised


class Projection(NamedTuple):
    """``x @ weight.T + bias``, multiplied in ``dtype``."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype


class DeferredCall:
    """``function(*inputs)``, under the autocast and grad mode of now.

    Attributes:
        tensors: Those among the inputs.
        shape: The result's, once it is known.
    """

    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        self.function, self.inputs = function, inputs
        self.tensors = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)]
        self.shape: torch.Size | None = None
        device = self.tensors[0].device.type if self.tensors else "cpu"
        is_cast = device != "meta" and torch.is_autocast_enabled(device)
        self._device_type = "cpu" if device == "meta" else device
        self._autocast = torch.get_autocast_dtype(device) if is_cast else None
        self._has_graph = torch.is_grad_enabled()
        self._repeatable: Repeatable | None = None
        self._versions: list[int | None] | None = None
        self.require_unchanged()

    def __str__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"Deferred({', '.join([name, *map(describe, self.tensors)])})"

    def run(self) -> Tensor:
        self.require_unchanged()
        if not torch.compiler.is_compiling():
            self._repeatable = self._repeatable or Repeatable(self.function)
        with (
            nullcontext() if self._repeatable is None else self._repeatable.run(),
            # A cast that was cached under no_grad would pass no gradient on.
            torch.autocast(self._device_type, self._autocast, self._autocast is not None, cache_enabled=False),
            torch.set_grad_enabled(self._has_graph and torch.is_grad_enabled()),
        ):
            head = self.function(*self.inputs)
        if not isinstance(head, Tensor) or not (head.is_floating_point() or head.is_complex()):
            found = f"a tensor of {head.dtype}" if isinstance(head, Tensor) else describe(head)
            raise SupervisionError(f"{self} must give one floating-point tensor, but gave {found}. Defer each head.")
        self.shape = head.shape
        return head

    def with_inputs(self, inputs: tuple[Any, ...]) -> "DeferredCall":
        twin = DeferredCall(self.function, inputs)
        vars(twin).update(_autocast=self._autocast, _has_graph=self._has_graph)
        return twin

    @property
    def requires_grad(self) -> bool:
        """A function that is no module may hold parameters unseen."""
        if not isinstance(self.function, nn.Module):
            return self._has_graph
        return self._has_graph and any(t.requires_grad for t in (*self.tensors, *self.function.parameters()))

    def parameters(self) -> list[Tensor]:
        """A module's trained ones, except those that FSDP holds sharded."""
        own = self.function.parameters() if isinstance(self.function, nn.Module) and self._has_graph else ()
        return [parameter for parameter in own if parameter.requires_grad and not hasattr(parameter, "placements")]

    def form(self) -> Hashable:
        """What of the inputs the shape may depend on."""
        leaves = pytree.tree_leaves(self.inputs)
        return tuple(leaf if isinstance(leaf, int | float) else getattr(leaf, "shape", None) for leaf in leaves)

    def known_shape(self) -> torch.Size | None:
        """The result's, if that takes no computing."""
        if self.shape is None and (projection := self.projection()) is not None:
            self.shape = projection.x.shape[:-1] + projection.weight.shape[:1]
        return self.shape

    def projection(self) -> Projection | None:
        """The call as a matrix product, if that is certainly all that it does. Hooks, such as FSDP's, have to run."""
        layer, arguments = self.function, self.inputs
        if isinstance(layer, nn.Linear) and getattr(layer.forward, "__func__", None) is nn.Linear.forward:
            if not calls_forward_alone(layer) or "weight" not in dict(layer.named_parameters(recurse=False)):
                return None
            arguments = (*arguments, layer.weight, layer.bias)
        elif layer is not F.linear:
            return None
        x, weight, bias, *_ = *arguments, None, None
        tensors = [x, weight] if bias is None else [x, weight, bias]
        if len(arguments) > 3 or not all(type(t) in _PLAIN and t.is_floating_point() for t in tensors):
            return None
        dtypes = {t.dtype if self._autocast is None or t.dtype == torch.float64 else self._autocast for t in tensors}
        fits = x.ndim > 1 and weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
        if not fits or len(dtypes) > 1:
            return None  # torch will say why
        self.require_unchanged()
        if not self._has_graph:
            x, weight, bias = x.detach(), weight.detach(), None if bias is None else bias.detach()
        return Projection(x, weight, bias, dtypes.pop())

    def require_unchanged(self) -> None:
        if torch.compiler.is_compiling():
            return
        versions = [None if tensor.is_inference() else version_of(tensor) for tensor in self.tensors]
        self._versions = self._versions or versions
        if versions != self._versions:
            raise SupervisionError(
                f"An input of {self} was changed in place, as by += or inplace=True, so the head can't be computed "
                "from it any more. Give it x.clone(), and have its function leave its inputs unchanged."
            )
