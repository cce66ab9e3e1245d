"""The first stage of a step: which term scores which head, with what weight. Nothing is computed yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._errors import SupervisionError, listing
from .._patterns import covered
from .._term import Term, TermSpec
from .._tree import Node
from .._weights import SideWeights
from ..deferred._head import Skipped
from ..scoring._entry import Entry
from ..scoring._targets import Targets
from ._layout import Layout
from ._select import Selection, default_main, head_names, hugging_face_extras, one, select
from ._tasks import weigh_side_heads


class Request(NamedTuple):
    """What a step is planned from: the nodes of an output, its targets, and the criterion's arguments."""

    nodes: list[Node]
    targets: Targets
    terms: list[Term]
    specs: list[TermSpec]
    main: str | None
    sides: SideWeights


@dataclass(slots=True)
class Plan:
    """What a step will score.

    Attributes:
        entries: Each term on each of its heads, those of weight 0 too.
        training: Whether the heads carry gradients.
        layout: What eval mode needs to know of this step, if it is a training step.
        absent: In eval mode, the heads that training scored and that are absent, without their values.
    """

    entries: list[Entry]
    selection: Selection
    training: bool
    layout: Layout | None
    _main: Node | SupervisionError | None
    absent: Sequence[Node] = ()

    @property
    def main(self) -> Node | None:
        """The main head; ``None`` where heads tie for it. Eval mode may lack it, which only its users mind."""
        if isinstance(self._main, SupervisionError):
            raise self._main
        return self._main

    def require_main(self) -> Node:
        if (main := self.main) is None:
            raise SupervisionError(
                f"Several of the heads {listing(head_names(self.selection.heads()))} are equally fine, so none is the "
                "main one. Name it: DeepSupervisionLoss(..., main='<name>'), or for a list, main='0' or main='-1'."
            )
        return main

    def is_main(self, node: Node) -> bool:
        return isinstance(self._main, Node) and self._main.name == node.name

    def skipped(self) -> list[Entry]:
        """The entries whose head or teacher this step left out."""
        untaught = [spec for spec, node in self.selection.teachers.items() if isinstance(node.value, Skipped)]
        return [entry for entry in self.entries if isinstance(entry.node.value, Skipped) or entry.spec in untaught]

    def lacks(self, patterns: Sequence[str]) -> list[str]:
        """The names of the absent heads that the patterns match."""
        return [self.absent[i].name for i in sorted({i for pattern in patterns for i in covered(pattern, self.absent)})]

    def main_entries(self) -> list[Entry]:
        """The entries that score the main head, its parts, or a container around it; a teacher's only if no other."""
        main = self.require_main()
        entries = [entry for entry in self.entries if entry.node.name == main.name] or [
            entry for entry in self.entries if entry.node.lies_in(main) or main.lies_in(entry.node)
        ]
        return entries if len(entries) < 2 else [entry for entry in entries if not entry.is_teacher()] or entries


def make_plan(request: Request, progress: float, before: Layout) -> Plan:
    """The plan of a training step."""
    selection = select(request.nodes, request.specs, strict=True)
    main = default_main(selection) if request.main is None else one(selection, "main", request.main)
    plan = Plan([], selection, True, Layout.of(selection, main, request.targets.shape(), before), main)
    weights = []
    for spec, heads in zip(request.specs, selection.by_term, strict=True):
        weights.append(spec.weights.of(heads, progress, strict=True))
        if spec.weights.preset is not None and not weights[-1][-1] and plan.is_main(heads[-1]):
            raise SupervisionError(
                f"weights={spec.weights.preset!r} gives the main head {heads[-1].name!r} weight 0, as it comes last. "
                "Return the main head first, or use weights='halving'."
            )
    weigh(plan, request, weights, progress)
    if not any(entry.weight for entry in plan.entries) and not weights_move(request.specs, request.sides):
        names = listing(entry.name for entry in plan.entries)
        raise SupervisionError(f"Every head has weight 0 ({names}). Give one a positive weight.")
    return plan


def weigh(plan: Plan, request: Request, weights: list[list[float]], progress: float) -> None:
    """Give the plan its entries: each term's ``weights``, under ``side_share`` and ``side_weight``."""
    entries: dict[str, Entry] = {}
    for spec, teacher in plan.selection.teachers.items():
        request.targets.set_teacher(spec.target, teacher.value)
    for term, spec, heads, values in zip(request.terms, request.specs, plan.selection.by_term, weights, strict=True):
        counted = [node for node, weight in zip(heads, values, strict=True) if weight]
        if extras := hugging_face_extras(spec, counted, request.main):
            raise SupervisionError(
                f"The network's output has {listing(extras)}, which by name is no prediction, and would be scored as "
                "a head. Leave it out with exclude=, or name the heads with heads=."
            )
        for node, weight in zip(heads, values, strict=True):
            if (name := spec.prefix + node.name) in entries:
                raise SupervisionError(f"Two entries are both named {name!r}. Give each of their terms its own name=.")
            entries[name] = Entry(
                spec.prefix + node.label, node.read_with(spec.class_dim), term, spec, weight, request.targets
            )
    plan.entries = list(entries.values())
    if request.sides == (1, None) or not entries:
        return
    if len(plan.selection.losses) > 1 and request.main is None:
        raise SupervisionError(
            "side_weight and side_share can't tell which precomputed losses are those of side heads. Leave them "
            "unset, and give their term weights= by name."
        )
    weigh_side_heads(plan.entries, [] if plan.main is None else plan.main_entries(), request.sides, progress)


def weights_move(specs: Sequence[TermSpec], sides: SideWeights) -> bool:
    return sides.move or any(spec.weights.anneals for spec in specs)
