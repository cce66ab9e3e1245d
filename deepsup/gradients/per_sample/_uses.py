"""Following each parameter through the graph, to the operations in which it meets the samples.

On the way lie *derived* nodes, which depend on parameters alone: a transpose, a cast, ``1 + weight``, a table of
positions. An operation that takes one, and is not derived itself, *uses* the parameters below it.
"""

from collections import defaultdict
from collections.abc import Collection, Container
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from ..._autograd_nodes import GraphNode, leaves_of, nodes_below
from ..._torch_private import outputs_of, saved_by
from ...supervision._nested import bare
from .._graph import COPYING, REARRANGING, Graph, kind_of
from ._examination import GraphFacts
from ._rules import RULES, BySample, Use

# Torch has rules to batch their backward. Layers are left out, so that no mixed part of a network counts as derived.
_DERIVING = REARRANGING | {"Expand", "Repeat", "Cat", "Stack", "ConstantPadNd", "Embedding", "Index", "IndexSelect"}
_DERIVING |= {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Pow", "Sqrt", "Rsqrt", "Exp", "Clamp", "ClampMin", "Relu"}
_DERIVING |= {"Sigmoid", "Tanh", "Softplus", "Softmax", "Sum", "Mean", "Var", "Std", "LinalgVectorNorm", "Mv", "Dot"}
_DERIVING |= {"Vdot", "Where", "UpsampleBilinear2D", "UpsampleBicubic2D", "UpsampleBicubic2DAa"}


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


class NormPlan(NamedTuple):
    """The parameters, by how their norms are taken.

    Attributes:
        routes: By node, for those whose every use has a rule.
        local: Others, by a node that keeps the samples apart and that all their gradient comes through.
        rest: Those without such a node.
    """

    routes: dict[GraphNode, list[Route]]
    local: dict[GraphNode, list[Tensor]]
    rest: list[Tensor]


def derived_nodes(
    graph: Graph, parameters: Container[Tensor], stop: Container[GraphNode] = ()
) -> dict[GraphNode, None]:
    """The parameters' own nodes and those derived from them, short of ``stop``, in a fixed order."""
    queue = [node for node in graph.nodes if hasattr(node, "variable") and node.variable in parameters]
    found = dict.fromkeys(queue)
    for node in queue:
        for user in graph.consumers[node]:
            is_new = user not in found and user not in stop and _may_be_derived(user)
            if is_new and all(child is None or child in found for child, _ in user.next_functions):
                found[user] = None
                queue.append(user)
    return found


def possible_uses(graph: Graph, derived: Collection[GraphNode]) -> set[GraphNode]:
    """The graph does not show inputs without a gradient, so a sum or a lookup that seems derived may be a use."""
    users = {user for node in derived for user in graph.consumers[node] if user not in derived}
    return users | {node for node in graph.nodes if node.name() in RULES}


def plan_norms(graph: Graph, parameters: Container[Tensor], facts: GraphFacts, ruleless: Container[Tensor]) -> NormPlan:
    """Reads the tensors that rules need. ``ruleless`` are parameters that get no route in any case."""
    derived = derived_nodes(graph, parameters, stop={*facts.layouts, *facts.hooked})
    operands = {
        (user, slot): leaves_of(nodes_below(child))
        for user in dict.fromkeys(user for node in derived for user in graph.consumers[node] if user not in derived)
        for slot, (child, _) in enumerate(user.next_functions)
        if child in derived
    }
    saved = cache(_read)  # activation checkpointing hands a tensor out only once
    rules = {use: rule for use in operands if (rule := _rule_for(*use, facts, saved)) is not None}
    saved.cache_clear()  # each rule now holds its own tensors, until its node has been passed
    sources = {(node, slot): _source(node.next_functions[slot]) for node, slot in rules}
    uses: dict[Tensor, list[tuple[GraphNode, int]]] = defaultdict(list)
    for use, below in operands.items():
        for parameter in below:
            uses[parameter].append(use)

    plan, starts = NormPlan(defaultdict(list), defaultdict(list), []), {}
    for parameter, own in uses.items():
        if parameter not in ruleless and all(use in rules for use in own):
            starts[parameter] = {sources[use][0][0] for use in own}
        elif (gateway := _gateway(graph, {node for node, _ in own}, facts)) is not None:
            plan.local[gateway].append(parameter)
        else:
            plan.rest.append(parameter)
    for use, rule in rules.items():
        if below := [parameter for parameter in operands[use] if parameter in starts]:
            edge, is_transposed = sources[use]
            is_final = _keeps_norms(edge[0], is_alone=len(starts[below[0]]) == 1)
            plan.routes[use[0]].append(Route(rule, edge, is_transposed, [] if is_final else below))
    return plan


def _gateway(graph: Graph, users: set[GraphNode], facts: GraphFacts) -> GraphNode | None:
    """The last node that keeps the samples apart on the paths to ``users``, if it is the same on all."""
    way = users | graph.above(users, stop=facts.layouts)
    gateway, *others = (node for node in way if node in facts.layouts or not graph.consumers[node])
    return gateway if gateway in facts.layouts and not others else None


def _may_be_derived(node: GraphNode) -> bool:
    kind = kind_of(node)
    is_real = kind in _DERIVING and all(output.dtype.is_floating_point for output in outputs_of(node))
    return is_real and not (kind == "Embedding" and saved_by(node, "sparse"))


def _read(node: GraphNode, name: str) -> Any:
    value = saved_by(node, name)
    return bare(value.detach()) if isinstance(value, Tensor) else value


def _rule_for(node: GraphNode, slot: int, facts: GraphFacts, saved: Any) -> BySample | None:
    if node.name() not in RULES or facts.layouts.get(node, {}).keys() != {0}:
        return None
    child, output = node.next_functions[slot]
    shape = outputs_of(child)[output].shape
    use = Use(slot, shape, outputs_of(node)[0].shape, facts.layouts[node][0], partial(saved, node))
    return RULES[node.name()](use) if shape.numel() else None


def _source(edge: tuple[GraphNode, int]) -> tuple[tuple[GraphNode, int], bool]:
    """The edge before any copies, casts and transposes of a matrix, and whether those transpose it."""
    is_transposed = False
    while (kind := kind_of(edge[0])) in COPYING or kind == "T":
        is_transposed ^= kind == "T" and len(outputs_of(edge[0])[0].shape) == 2
        edge = edge[0].next_functions[0]
    return edge, is_transposed


def _keeps_norms(node: GraphNode, *, is_alone: bool) -> bool:
    """Whether the norm can be taken at ``node``: it is the parameter, or rearranges it for all of its uses."""
    while is_alone and kind_of(node) in REARRANGING:
        node = node.next_functions[0][0]
    return hasattr(node, "variable")
