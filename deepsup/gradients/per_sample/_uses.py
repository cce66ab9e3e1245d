"""Following each parameter through the graph, to the operations in which it meets the samples.

On the way lie *derived* nodes, which depend on parameters alone: a transpose, a cast, ``1 + weight``, a table of
positions. An operation that takes one, and is not derived itself, *uses* the parameters below it.
"""

from collections import defaultdict
from collections.abc import Collection, Container
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..._torch_private import outputs_of, saved_by
from ...supervision._nested import bare
from .._graph import Graph, GraphNode, kind_of, leaves_of, nodes_below
from ._examination import Findings
from ._rules import RULES, BySample, Use

_COPYING = {"Alias", "Clone", "ToCopy"}
# Their backward keeps a gradient's norm.
_REARRANGING = _COPYING | {"T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_REARRANGING |= {"Slice", "Select", "Split", "SplitWithSizes", "Unbind", "Flip", "Neg"}
# Their backward works under vmap.
_DERIVING = _REARRANGING | {"Expand", "Repeat", "Cat", "Stack", "ConstantPadNd", "Embedding", "Index", "IndexSelect"}
_DERIVING |= {"Add", "Sub", "Rsub", "Mul", "Div", "Exp", "Sigmoid", "Tanh", "Softplus", "Softmax", "Relu", "Clamp"}
_DERIVING |= {"UpsampleBilinear2D", "UpsampleBicubic2D"}


class Route(NamedTuple):
    """How one use's gradients get to its parameters.

    Attributes:
        by_sample: Gives the samples' gradients of the operand.
        edge: The operand, before any copies, casts and transposes.
        is_transposed: Whether the operand is the transpose of ``edge``.
        parameters: Those to which the gradients must be carried on. None if their norm is that at ``edge``.
    """

    by_sample: BySample
    edge: tuple[GraphNode, int]
    is_transposed: bool
    parameters: list[Tensor]


class Division(NamedTuple):
    """Attributes:
    routes: By node, for the parameters whose every use has a rule.
    local: Other parameters, by the one node that uses them, which keeps the samples apart.
    rest: All others.
    """

    routes: dict[GraphNode, list[Route]]
    local: dict[GraphNode, list[Tensor]]
    rest: list[Tensor]


def derived_nodes(
    graph: Graph, parameters: Container[Tensor], stop: Container[GraphNode] = ()
) -> dict[GraphNode, None]:
    """The parameters' own nodes and those derived from them, short of ``stop``, in an order that all ranks share."""
    queue = [node for node in graph.nodes if hasattr(node, "variable") and node.variable in parameters]
    found = dict.fromkeys(queue)
    for node in queue:
        for user in graph.consumers[node]:
            is_new = user not in found and user not in stop and _may_be_derived(user)
            if is_new and all(child is None or child in found for child, _ in user.next_functions):
                found[user] = None
                queue.append(user)
    return found


def possible_uses(graph: Graph, derived: Collection[GraphNode]) -> dict[GraphNode, None]:
    """The graph does not show inputs without a gradient, so a sum or a lookup that seems derived may be a use."""
    users = (user for node in derived for user in graph.consumers[node])
    return dict.fromkeys(user for user in users if user not in derived or user.name() in RULES)


def divide(graph: Graph, parameters: Container[Tensor], findings: Findings, ruleless: Container[Tensor]) -> Division:
    """This reads what the nodes have saved. ``ruleless`` are parameters that get no route in any case."""
    derived = derived_nodes(graph, parameters, stop={*findings.layouts, *findings.hooked})
    operands = {
        (user, slot): leaves_of(nodes_below(child))
        for user in dict.fromkeys(user for node in derived for user in graph.consumers[node] if user not in derived)
        for slot, (child, _) in enumerate(user.next_functions)
        if child in derived
    }
    uses: dict[Tensor, list[tuple[GraphNode, int]]] = defaultdict(list)
    for use, below in operands.items():
        for parameter in below:
            uses[parameter].append(use)
    saved = cache(_read)  # activation checkpointing hands a tensor out only once
    rules = {use: rule for use in operands if (rule := _rule_for(*use, findings, saved)) is not None}
    sources = {(node, slot): _source(node.next_functions[slot]) for node, slot in rules}

    division, carried, direct = Division(defaultdict(list), defaultdict(list), []), set(), set()
    for parameter, own in uses.items():
        if parameter in ruleless or not all(use in rules for use in own):
            node, *others = {node for node, _ in own}
            (division.local[node] if node in findings.layouts and not others else division.rest).append(parameter)
            continue
        carried.add(parameter)
        # Uses of one tensor, or of the parts that it is split into, are added up there.
        starts = {sources[use][0][0] for use in own}
        direct |= {use for use in own if _keeps_norms(node := sources[use][0][0], is_alone=starts == {node})}
    for use, rule in rules.items():
        if below := [parameter for parameter in operands[use] if parameter in carried]:
            division.routes[use[0]].append(Route(rule, *sources[use], [] if use in direct else below))
    return division


def _may_be_derived(node: GraphNode) -> bool:
    kind = kind_of(node)
    is_real = kind in _DERIVING and all(output.dtype.is_floating_point for output in outputs_of(node))
    return is_real and not (kind == "Embedding" and saved_by(node, "sparse"))


def _read(node: GraphNode, name: str) -> Any:
    value = saved_by(node, name)
    return bare(value.detach()) if isinstance(value, Tensor) else value


def _rule_for(node: GraphNode, slot: int, findings: Findings, saved: Any) -> BySample | None:
    if node.name() not in RULES or findings.layouts.get(node, {}).keys() != {0}:
        return None
    child, output = node.next_functions[slot]
    shape = outputs_of(child)[output].shape
    use = Use(slot, shape, outputs_of(node)[0].shape, findings.layouts[node][0], partial(saved, node))
    return RULES[node.name()](use) if shape.numel() else None


def _source(edge: tuple[GraphNode, int]) -> tuple[tuple[GraphNode, int], bool]:
    """The edge before any copies, casts and transposes of a matrix, and whether those transpose it."""
    is_transposed = False
    while (kind := kind_of(edge[0])) in _COPYING or kind == "T":
        is_transposed ^= kind == "T" and len(outputs_of(edge[0])[0].shape) == 2
        edge = edge[0].next_functions[0]
    return edge, is_transposed


def _keeps_norms(node: GraphNode, *, is_alone: bool) -> bool:
    """Whether the norm can be taken at ``node``: it is the parameter, or its only use rearranges it."""
    while is_alone and kind_of(node) in _REARRANGING:
        node = node.next_functions[0][0]
    return hasattr(node, "variable")
