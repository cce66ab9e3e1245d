"""A training step's plan without its tensors. Most steps repeat the last, and so need no planning of their own."""

from typing import Any, NamedTuple

from .._tree import Node
from ..deferred._head import Deferred, call_of
from ..scoring._entry import Entry
from ._layout import Layout
from ._plan import Plan, Request
from ._select import Selection


def form_of(request: Request) -> list[Any]:
    """All that a plan with fixed weights depends on."""
    return [request.specs, request.sides, [(node.path, _form(node.value)) for node in request.nodes]]


def _form(value: Any) -> Any:
    return (Deferred, call_of(value).form()) if isinstance(value, Deferred) else getattr(value, "shape", None)


class CachedPlan(NamedTuple):
    """Heads are given by their places among the output's nodes."""

    form: list[Any]
    entries: list[tuple[str, int, int, float]]  # name, node, term, weight
    main: int | None
    layout: Layout | None

    @classmethod
    def of(cls, plan: Plan, request: Request) -> "CachedPlan | None":
        """``None`` where weights come from a callable, heads are cut from stacks or containers, or one teaches."""
        if request.sides.move or not all(s.weights.are_fixed and s.stack_dim is None for s in request.specs):
            return None
        places = {node: i for i, node in enumerate(request.nodes)}
        scored = [node for nodes in plan.selection.by_term for node in nodes]
        if plan.selection.teachers or not all(node in places for node in scored):
            return None
        pairs = zip(plan.entries, scored, strict=True)
        entries = [(e.name, places[node], request.terms.index(e.term), e.weight) for e, node in pairs]
        return cls(form_of(request), entries, None if plan.main is None else places[plan.main], plan.layout)

    def plan(self, request: Request) -> Plan:
        nodes, targets, terms, specs, *_ = request
        by_term: list[list[Node]] = [[] for _ in terms]
        entries = []
        for name, node, term, weight in self.entries:
            by_term[term].append(nodes[node])
            entries.append(
                Entry(name, nodes[node].read_with(specs[term].class_dim), terms[term], specs[term], weight, targets)
            )
        main = None if self.main is None else nodes[self.main]
        return Plan(entries, Selection(nodes, by_term), True, self.layout, main)
