"""The autograd graph behind a tensor."""

from collections import defaultdict
from typing import Any

from torch import Tensor

GraphNode = Any  # torch.autograd.graph.Node, whose subclasses have further attributes


def nodes_below(root: GraphNode, stop: GraphNode = None) -> list[GraphNode]:
    """``root`` and each node that its gradient flows on to, short of ``stop``."""
    seen, queue = {root, stop, None}, [] if root is None else [root]
    for node in queue:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                queue.append(child)
    return queue


def leaves_of(nodes: list[GraphNode]) -> list[Tensor]:
    """The tensors whose ``.grad`` these nodes fill."""
    return [node.variable for node in nodes if hasattr(node, "variable")]


def consumers_of(nodes: list[GraphNode]) -> dict[GraphNode, list[GraphNode]]:
    """For each node, those that send it a gradient."""
    consumers = defaultdict(list)
    for node in nodes:
        for child, _ in node.next_functions:
            consumers[child].append(node)
    return consumers


def is_multiple_of(tensor: Tensor, source: Tensor) -> bool:
    """Whether ``tensor`` has its gradient from ``source`` alone, with no other branch on the way."""
    node: GraphNode = tensor.grad_fn
    while node is not None and node is not source.grad_fn:
        children = [child for child, _ in node.next_functions if child is not None]
        node = children[0] if len(children) == 1 else None
    return node is not None


def refuse_reentrant(nodes: list[GraphNode], who: str) -> None:
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise RuntimeError(
            f"{who} can't see the parameters inside reentrant activation checkpointing. "
            "Call checkpoint(..., use_reentrant=False)."
        )
