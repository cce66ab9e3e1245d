"""Adding up the norms that rules give, while a backward pass goes by."""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..._autograd_nodes import GraphNode, nodes_below
from ..._torch_private import has_packed_tensors, outputs_of
from ...supervision._nested import bare, widen
from .._graph import Gradients
from .._probing import probing
from ._outer import Outer, norms_of_sum
from ._uses import Route

Edge = tuple[GraphNode, int]


class Collector:
    """Holds a tensor's per-sample gradients only until the last of its uses has been passed."""

    def __init__(self, routes: dict[GraphNode, list[Route]]) -> None:
        self._routes = dict(routes)
        self._missing = Counter(edge for each in routes.values() for route in each for edge in _ends(route))
        self._parts: dict[Edge, list[Tensor | Outer]] = defaultdict(list)
        self._norms: list[Tensor] = []

    @property
    def nodes(self) -> list[GraphNode]:
        return list(self._routes)

    def take(self, node: GraphNode, gradients: Gradients) -> None:
        """The gradients of the outputs of a node."""
        routes, gradient = self._routes.pop(node, ()), gradients[0]
        if gradient is None or not routes:
            return
        with torch.no_grad(), torch.autocast(gradient.device.type, enabled=False):
            gradient = widen(bare(gradient))
            for route in routes:
                for edge, part in zip(_ends(route), _parts(route, gradient), strict=True):
                    self._add(edge, part)

    def norms(self) -> list[Tensor]:
        """A ``(B,)`` vector for each tensor that got a gradient."""
        return self._norms + [norms_of_sum(parts) for parts in self._parts.values()]

    def _add(self, edge: Edge, part: Tensor | Outer) -> None:
        parts = self._parts[edge]
        if parts and isinstance(part, Tensor) and isinstance(parts[-1], Tensor):
            parts[-1] = parts[-1] + part
        else:
            parts.append(part)
        self._missing[edge] -= 1
        if not self._missing[edge]:
            self._norms.append(norms_of_sum(self._parts.pop(edge)))


def _ends(route: Route) -> list[Edge]:
    return [(get_gradient_edge(parameter).node, 0) for parameter in route.parameters] or [route.edge]


def _parts(route: Route, gradient: Tensor) -> list[Tensor | Outer]:
    """The samples' gradients at each of the route's ends."""
    part = route.by_sample(gradient)
    if route.is_transposed:
        part = part.transposed() if isinstance(part, Outer) else part.mT
    if not route.parameters:
        return [part]
    node, output = route.edge
    formed = part.formed() if isinstance(part, Outer) else part
    formed = formed.reshape(len(formed), *outputs_of(node)[output].shape)

    def carry(one: Tensor) -> Any:
        return torch.autograd.grad([GradientEdge(node, output)], route.parameters, [one], retain_graph=True)

    if not any(map(has_packed_tensors, nodes_below(node))):
        return [widen(each) for each in torch.vmap(carry)(formed)]
    with probing(None, gradient.device, []):  # checkpointing runs its forward again, which may not work under vmap
        return [widen(torch.stack(each)) for each in zip(*map(carry, formed), strict=True)]
