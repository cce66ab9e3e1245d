"""A training step's plan without its tensors. Most steps repeat the last, and so need no planning of their own."""

from typing import Any, NamedTuple

from .._tree import Node
from ..scoring._entry import Entry
from ._layout import Layout
from ._plan import Plan, Request
from ._select import Selection


def form_of(request: Request) -> list[Any]:
    """All that a plan with fixed weights depends on."""
    return [request.specs, request.sides, [(n.path, getattr(n.value, "shape", None)) for n in request.nodes]]


class Blueprint(NamedTuple):
    """Heads are given by their places among the output's nodes."""

    form: list[Any]
    entries: list[tuple[str, int, int, float]]  # name, node, term, weight
    main: int | None
    layout: Layout | None

    @classmethod
    def of(cls, plan: Plan, request: Request) -> "Blueprint | None":
        """``None`` where weights come from a callable, heads are cut from stacks or containers, or one teaches."""
        if request.sides.move or not all(s.weights.are_fixed and s.stack_dim is None for s in request.specs):
            return None
        places = {node: i for i, node in enumerate(request.nodes)}
        if plan.selection.teachers or not all(entry.node in places for entry in plan.entries):
            return None
        entries = [(e.name, places[e.node], request.terms.index(e.term), e.weight) for e in plan.entries]
        return cls(form_of(request), entries, None if plan.main is None else places[plan.main], plan.layout)

    def plan(self, request: Request) -> Plan:
        nodes, targets, terms, specs, *_ = request
        by_term: list[list[Node]] = [[] for _ in terms]
        entries = []
        for name, node, term, weight in self.entries:
            by_term[term].append(nodes[node])
            entries.append(Entry(name, nodes[node], terms[term], specs[term], weight, targets))
        main = None if self.main is None else nodes[self.main]
        return Plan(entries, Selection(nodes, by_term), True, self.layout, main)
