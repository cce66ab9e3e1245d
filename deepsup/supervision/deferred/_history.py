"""What earlier steps showed of deferred heads, so that a head is computed only to be scored."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from ..._autograd_nodes import leaves_of, nodes_below
from .._ranks import world_size
from ._call import DeferredCall


class DeferredHistory:
    """Each deferred head's shape and parameters, by its name."""

    def __init__(self) -> None:
        self._shapes: dict[tuple[str, bool], tuple[Hashable, torch.Size | None]] = {}
        self._parameters: dict[str, list[Tensor]] = {}

    def recall_shapes(self, calls: dict[str, DeferredCall], *, training: bool) -> None:
        for name, call in calls.items():
            form, shape = self._shapes.get((name, training), (None, None))
            if call.known_shape() is None and form == call.form():
                call.shape = shape

    def note_shapes(self, calls: dict[str, DeferredCall], *, training: bool) -> None:
        self._shapes |= {(name, training): (call.form(), call.shape) for name, call in calls.items()}

    def parameters(self, name: str, call: DeferredCall) -> list[Tensor]:
        """The parameters that DDP expects a gradient for. Only the graph of one call shows a plain function's."""
        if isinstance(call.function, nn.Module) or world_size() == 1:
            return call.parameters()
        if name not in self._parameters:
            nodes = nodes_below(call.run().grad_fn, without=[tensor.grad_fn for tensor in call.tensors])
            self._parameters[name] = [leaf for leaf in leaves_of(nodes) if isinstance(leaf, nn.Parameter)]
        return self._parameters[name]
