"""The autograd graph behind a tensor."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._torch_private import running_backward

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


def is_multiple_of(tensor: Tensor, source: GraphNode) -> bool:
    """Whether ``tensor`` has its gradient from ``source`` alone, with no other branch on the way."""
    node: GraphNode = tensor.grad_fn
    while node is not None and node is not source:
        children = [child for child, _ in node.next_functions if child is not None]
        node = children[0] if len(children) == 1 else None
    return node is not None


def refuse_reentrant(nodes: list[GraphNode], who: str) -> None:
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise RuntimeError(
            f"{who} can't see the parameters inside reentrant activation checkpointing. "
            "Call checkpoint(..., use_reentrant=False)."
        )


def refuse_hidden(parameters: nn.Module | dict[Tensor, str], nodes: list[GraphNode], who: str) -> ExitStack:
    """Until the result is closed, a gradient from a nested backward for a parameter that ``nodes`` lack raises.

    That comes from a Function that calls ``backward`` inside its own, as reversible layers do.
    """
    own_pass = running_backward()

    def refuse(name: str, _: Tensor) -> None:
        if running_backward() != own_pass:
            raise RuntimeError(
                f"{who} can't see {name!r}, whose gradient comes from a backward inside a backward. "
                "Pass that parameter to the Function as an input, or use checkpoint(..., use_reentrant=False)."
            )

    if isinstance(parameters, nn.Module):
        parameters = {parameter: name for name, parameter in parameters.named_parameters()}
    shown, hooks = set(leaves_of(nodes)), ExitStack()
    for parameter, name in parameters.items():
        if parameter.requires_grad and parameter not in shown:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(refuse, name)))
    return hooks
