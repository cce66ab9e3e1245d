"""The autograd graph behind a tensor."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from .._autograd_nodes import GraphNode, leaves_of, nodes_below
from .._torch_private import outputs_of, running_backward

Gradients = tuple[Tensor | None, ...]

# Kinds of node whose backward only moves a gradient's values, and so keeps its norm.
COPYING = {"Alias", "Clone", "ToCopy"}
REARRANGING = COPYING | {"T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
REARRANGING |= {"Slice", "Select", "Split", "SplitWithSizes", "Unbind", "Flip"}


def kind_of(node: GraphNode) -> str:
    """``"Add"`` for ``AddBackward0`` and its overloads. Empty unless the node is of one of torch's own operations."""
    kind, _, overload = node.name().rpartition("Backward")
    return kind if overload.isdigit() else ""


class Graph:
    """The nodes behind a tensor.

    Attributes:
        consumers: For each node, those that send it a gradient.
    """

    def __init__(self, root: GraphNode) -> None:
        self.nodes = nodes_below(root)
        self.consumers: dict[GraphNode, list[GraphNode]] = defaultdict(list)
        for node in self.nodes:
            for child, _ in node.next_functions:
                self.consumers[child].append(node)

    def above(self, nodes: Iterable[GraphNode], stop: Container[GraphNode] = ()) -> set[GraphNode]:
        """The nodes that a backward pass runs on its way to ``nodes``, back to the last of ``stop`` on each path."""
        found, queue = set(), list(nodes)
        for node in queue:
            for consumer in () if node in stop else self.consumers[node]:
                if consumer not in found:
                    found.add(consumer)
                    queue.append(consumer)
        return found

    def visit(
        self,
        root: Tensor,
        seed: Tensor,
        nodes: Collection[GraphNode],
        look: Callable[[GraphNode, Gradients], Gradients | None],
    ) -> None:
        """A backward pass that shows ``look`` the gradients of each node's outputs, and computes no more than those.

        ``look`` may return others in their place. They are not held, and the graph stays usable.
        """
        running = self.above(nodes)
        last = {node: range(len(outputs_of(node))) for node in nodes if node not in running}
        edges = [GradientEdge(node, output) for node, outputs in last.items() for output in outputs]
        with ExitStack() as hooks:
            for node in running.intersection(nodes):
                hooks.enter_context(node.register_prehook(partial(look, node)))
            found = iter(torch.autograd.grad(root, edges, seed, retain_graph=True, allow_unused=True) if edges else ())
        for node, outputs in last.items():
            look(node, tuple(next(found) for _ in outputs))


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
