"""Walking the autograd graph."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

GraphNode = Any  # torch.autograd.graph.Node, whose subclasses have further attributes


def nodes_below(root: GraphNode, without: Iterable[GraphNode] = ()) -> list[GraphNode]:
    """``root`` and each node that its gradient flows on to, by a path that avoids ``without``."""
    seen = {None, *without}
    queue = [] if root in seen else [root]
    for node in queue:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                queue.append(child)
    return queue


def leaves_of(nodes: list[GraphNode]) -> list[Tensor]:
    """The tensors whose ``.grad`` these nodes fill."""
    return [node.variable for node in nodes if hasattr(node, "variable")]
