"""The first stage of a step: which term scores which head, with what weight. Nothing is computed yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._errors import SupervisionError, Warn, listing
from .._patterns import covered
from .._term import Term, TermSpec
from .._tree import Node
from .._weights import Weight, weight_at
from ..scoring._entry import Entry
from ..scoring._targets import Targets
from ._layout import Layout
from ._select import Selection, default_main, extras_among, head_names, names_a_side_head, one, select
from ._tasks import answers, rivals


class Request(NamedTuple):
    """What a step is planned from: the nodes of an output, its targets, and the criterion's arguments."""

    nodes: list[Node]
    targets: Targets
    terms: list[Term]
    specs: list[TermSpec]
    main: str | None
    side_weight: Weight
    warn: Warn

    @property
    def doubts(self) -> Warn | None:
        return self.warn if self.main is None else None


@dataclass(slots=True)
class Plan:
    """What a step will score.

    Attributes:
        entries: Each term on each of its heads, those of weight 0 too.
        training: Whether the heads carry gradients.
        layout: What eval mode needs to know of this step, if it is a training step.
        doubts: Where nobody stated the main head: what is told of a doubt about it, once somebody uses it.
        absent: In eval mode, the heads that training scored and that did not come, without their values.
    """

    entries: list[Entry]
    selection: Selection
    training: bool
    layout: Layout | None
    _main: Node | SupervisionError | None
    doubts: Warn | None = None
    absent: Sequence[Node] = ()

    @property
    def main(self) -> Node | None:
        """The model's answer; ``None`` where heads tie for it. Eval mode may lack it, which only its users mind."""
        if isinstance(self._main, SupervisionError):
            raise self._main
        return self._main

    def require_main(self) -> Node:
        if (main := self.main) is None:
            raise SupervisionError(
                f"Several of the heads {listing(head_names(self.selection.heads()))} are equally fine, so which is the "
                "model's answer? Name it: DeepSupervisionLoss(..., main='0') for the first, or main='-1' for the last."
            )
        if self.doubts is not None and (rival := next(rivals(main, self.selection, self.entries), None)):
            self.doubts(
                f"Head {main.name!r} is taken for the model's answer, as no head before it is as fine, but {rival!r} "
                "looks more like it. Name the answer: DeepSupervisionLoss(..., main='<name>')."
            )
        return main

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


def make_plan(request: Request, progress: float) -> Plan:
    """The plan of a training step."""
    selection = select(request.nodes, request.specs, strict=True)
    main = (
        checked_default_main(selection, request.warn) if request.main is None else one(selection, "main", request.main)
    )
    by_term = zip(request.specs, selection.by_term, strict=True)
    weights = [spec.weights.of(heads, progress, strict=True) for spec, heads in by_term]
    plan = weighed(Plan([], selection, True, None, main, request.doubts), request, weights, progress)
    is_doubted = (
        request.main is None and main is not None and any(rivals(main, selection, plan.entries, of_other_tasks=False))
    )
    plan.layout = Layout.of(selection, None if is_doubted else main, request.targets.shape())
    return plan


def checked_default_main(selection: Selection, warn: Warn) -> Node | None:
    main = default_main(selection)
    if main is not None and names_a_side_head(main.name) and not all(map(names_a_side_head, selection.scored())):
        warn(
            f"Head {main.name!r} is taken for the model's answer, as no other is finer, but is named like a side "
            "head. Name the answer: DeepSupervisionLoss(..., main='<name>')."
        )
    return main


def weighed(plan: Plan, request: Request, weights: list[list[float]], progress: float) -> Plan:
    """The plan with its entries: each term's ``weights``, times ``side_weight``. It refuses what can't be meant."""
    entries: dict[str, Entry] = {}
    for spec, teacher in plan.selection.teachers.items():
        request.targets.set_teacher(spec.target, teacher.value)
    for term, spec, heads, values in zip(request.terms, request.specs, plan.selection.by_term, weights, strict=True):
        counted = [node for node, weight in zip(heads, values, strict=True) if weight]
        if extras := extras_among(spec, counted, request.main):
            request.warn(
                f"The network's output has {listing(extras)}, by name no prediction, and that is scored as a head. "
                "Leave it out with exclude=, or name the heads with heads=."
            )
        for node, weight in zip(heads, values, strict=True):
            if (name := spec.prefix + node.label) in entries:
                raise SupervisionError(f"Two entries are both named {name!r}. Give each of their terms its own name=.")
            if not weight and spec.weights.preset is not None and plan.main is not None and plan.main.name == node.name:
                raise SupervisionError(
                    f"weights={spec.weights.preset!r} gives the main head {node.label!r} weight 0, as it comes last. "
                    "Return the main head first, or use weights='halving'."
                )
            entries[name] = Entry(name, node, term, spec, weight, request.targets)
    plan.entries = list(entries.values())
    if request.side_weight != 1:
        if len(plan.selection.losses) > 1 and request.main is None:
            request.warn(
                "side_weight can't tell which precomputed losses are those of side heads. Leave it at 1, and give "
                "their term weights= by name."
            )
        spared, factor = (
            answers(plan.entries, plan.main_entries(), request.warn),
            weight_at(request.side_weight, progress),
        )
        for entry in plan.entries:
            entry.weight *= 1 if entry in spared else factor
    if not any(entry.weight for entry in plan.entries) and not weights_move(request.specs, request.side_weight):
        raise SupervisionError(f"Every head has weight 0 ({listing(entries)}). Give one a positive weight.")
    return plan


def weights_move(specs: Sequence[TermSpec], side_weight: Weight) -> bool:
    return callable(side_weight) or any(spec.weights.anneals for spec in specs)
