"""A training step's plan without its tensors. Most steps repeat the last, and so need no planning of their own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ._entry import Entry
from ._layout import Layout
from ._plan import Plan
from ._select import Selection
from ._targets import Targets
from ._term import Term, TermSpec
from ._tree import Node
from ._weights import Weight


def form_of(nodes: list[Node], specs: list[TermSpec], side_weight: Weight) -> list[Any]:
    """All that a plan with fixed weights depends on."""
    return [specs, side_weight, [(node.path, getattr(node.value, "shape", None)) for node in nodes]]


class Blueprint(NamedTuple):
    """Heads are given by their places among the output's nodes."""

    form: list[Any]
    entries: list[tuple[str, int, int, float]]  # name, node, term, weight
    main: int | None
    layout: Layout | None

    @classmethod
    def of(cls, plan: Plan, nodes: list[Node], terms: Sequence[Term], form: list[Any]) -> "Blueprint | None":
        """``None`` where weights come from a callable, or heads are cut from stacks or containers."""
        places, (specs, side_weight, _) = {node: i for i, node in enumerate(nodes)}, form
        if callable(side_weight) or not all(spec.weights.are_fixed and spec.stack_dim is None for spec in specs):
            return None
        if not all(entry.node in places for entry in plan.entries):
            return None
        entries = [(e.name, places[e.node], terms.index(e.term), e.weight) for e in plan.entries]
        return cls(form, entries, None if plan.main is None else places[plan.main], plan.layout)

    def plan(self, nodes: list[Node], terms: Sequence[Term], targets: Targets) -> Plan:
        specs, entries = self.form[0], []
        by_term: list[list[Node]] = [[] for _ in terms]
        for name, node, term, weight in self.entries:
            by_term[term].append(nodes[node])
            entries.append(Entry(name, nodes[node], terms[term], specs[term], weight, targets))
        main = None if self.main is None else nodes[self.main]
        return Plan(entries, Selection(nodes, by_term, set()), True, self.layout, main)
