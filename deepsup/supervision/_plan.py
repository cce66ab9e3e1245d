"""The first stage of a step: which term scores which head, with what weight. Nothing is computed yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ._entry import Entry
from ._errors import SupervisionError, Warn, listing
from ._eval_names import NAME_MAIN, EvalNames, Hints
from ._layout import Layout
from ._patterns import find
from ._select import Selection, default_main, finest, head_names, names_a_side_head, one, select
from ._targets import Targets
from ._term import Term, TermSpec, spec_of
from ._tree import Node
from ._weights import Weight, weight_at


@dataclass(slots=True)
class Plan:
    """What a step will score.

    Attributes:
        entries: Each term on each of its heads, those of weight 0 too.
        training: Whether the heads carry gradients.
        layout: What eval mode needs to know of this step, if it is a training step.
    """

    entries: list[Entry]
    selection: Selection
    training: bool
    layout: Layout | None
    _main: Node | SupervisionError | None

    @property
    def main(self) -> Node | None:
        """The model's answer; ``None`` where heads tie for it. Eval mode may lack it, which only its users mind."""
        if isinstance(self._main, SupervisionError):
            raise self._main
        return self._main

    def require_main(self) -> Node:
        if (main := self.main) is None:
            raise SupervisionError(
                f"Several of the heads {listing(head_names(self.selection.nodes))} are equally fine, so which is the "
                "model's answer? Name it: DeepSupervisionLoss(..., main='-1') for the last, or main='0' for the first."
            )
        return main

    def main_entries(self) -> list[Entry]:
        """The entries that score the main head, its parts, or a container around it; a teacher's only if no other."""
        main = self.require_main()
        entries = [entry for entry in self.entries if entry.node.name == main.name] or [
            entry for entry in self.entries if entry.node.lies_in(main) or main.lies_in(entry.node)
        ]
        return entries if len(entries) < 2 else [entry for entry in entries if not entry.is_teacher()] or entries


def make_plan(
    nodes: list[Node],
    terms: Sequence[Term],
    main: str | None,
    side_weight: Weight,
    targets: Targets,
    warn: Warn,
    *,
    progress: float,
) -> Plan:
    """The plan of a training step."""
    specs = [spec_of(term) for term in terms]
    selection = select(nodes, specs, strict=True)
    main_head = _default_main(selection, warn) if main is None else one(selection, "main", main)
    weights = [s.weights.of(heads, progress, strict=True) for s, heads in zip(specs, selection.by_term, strict=True)]
    entries = _entries(terms, specs, selection, weights, targets)
    plan = Plan(entries, selection, True, Layout.of(selection, main_head), main_head)
    _weigh(plan, specs, side_weight, progress)
    return plan


def make_eval_plan(
    nodes: list[Node],
    terms: Sequence[Term],
    main: str | None,
    side_weight: Weight,
    targets: Targets,
    warn: Warn,
    *,
    layout: Layout,
    hints: Hints,
) -> Plan:
    """The plan of a step in eval mode, where weights stand still so that losses compare from epoch to epoch."""
    specs, names = [spec_of(term) for term in terms], EvalNames(nodes, terms, main, layout, targets, hints, warn)
    names.check_terms()

    def weights_of(selection: Selection, progress: float = 0.0) -> list[list[float]]:
        return [names.weights(i, heads, progress) if heads else [] for i, heads in enumerate(selection.by_term)]

    def outcome(selection: Selection) -> Any:
        try:
            return [[node.label for node in heads] for heads in selection.by_term], weights_of(selection)
        except SupervisionError:
            return None

    def plan_at(progress: float) -> Plan:
        entries = _entries(terms, specs, names.selection, weights_of(names.selection, progress), targets)
        plan = Plan(entries, names.selection, False, None, main_head)
        _weigh(plan, specs, side_weight, progress)
        return plan

    main_head = _eval_main(names, main, warn)
    plan = plan_at(0.0)
    if any(outcome(other) != outcome(names.selection) for other in names.other_readings()):
        warn(
            "Fewer heads came in eval mode than in training, and which they are changes their weight or term. They "
            f"are taken as they came: {listing(head_names(names.selection.nodes))}. "
            + (NAME_MAIN if main is None else "main= does not tell; leave None in the places of the other heads.")
        )
    if not any(entry.weight for entry in plan.entries):  # they may only start at 0
        plan = plan_at(1.0)
    if not any(entry.weight for entry in plan.entries):
        warn("Every head that came in eval mode has weight 0, so the loss there is always 0. Change weights=.")
    elif isinstance(main_head, Node) and _starts_at_zero(plan, plan_at):
        warn(
            f"Eval mode weighs as at progress 0, where the main head {main_head.label!r} has weight 0, so the loss "
            "there leaves it out. Start its weights= above 0."
        )
    return plan


def plan_answer(
    nodes: list[Node],
    terms: Sequence[Term],
    main: str | None,
    targets: Targets,
    warn: Warn,
    *,
    layout: Layout,
    hints: Hints,
) -> Plan:
    """The heads of an eval-mode output that is not to be scored."""
    names = EvalNames(nodes, terms, main, layout, targets, hints, warn, scoring=False)
    return Plan([], names.selection, False, None, _eval_main(names, main, warn))


def _default_main(selection: Selection, warn: Warn) -> Node | None:
    main = default_main(selection)
    if main is not None and names_a_side_head(main.name) and not all(map(names_a_side_head, selection.scored())):
        warn(
            f"Head {main.name!r} is taken for the model's answer, as no other is finer, but is named like a side "
            "head. Name the answer: DeepSupervisionLoss(..., main='<name>')."
        )
    return main


def _eval_main(names: EvalNames, main: str | None, warn: Warn) -> Node | SupervisionError | None:
    selection = names.selection
    if names.alone:
        return selection.nodes[0]
    if main is None:
        return _default_main(selection, warn)
    if not find(main, selection.nodes) and len(hits := find(main, selection.as_they_came().nodes)) == 1:
        return next(node for node in selection.nodes if node.label == hits[0].name and node.value is hits[0].value)
    try:
        return one(selection, "main", main)
    except SupervisionError as error:
        return error.with_traceback(None)


def _entries(
    terms: Sequence[Term], specs: list[TermSpec], selection: Selection, weights: list[list[float]], targets: Targets
) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for term, spec, heads, values in zip(terms, specs, selection.by_term, weights, strict=True):
        for node, weight in zip(heads, values, strict=True):
            name = spec.prefix + node.label
            if name in entries:
                raise SupervisionError(f"Two entries are both named {name!r}. Give each of their terms its own name=.")
            entries[name] = Entry(name, node, term, spec, weight, targets)
    return list(entries.values())


def _weigh(plan: Plan, specs: list[TermSpec], side_weight: Weight, progress: float) -> None:
    """Apply ``side_weight``, and refuse weights that can't be meant."""
    for entry in plan.entries:
        preset = None if entry.weight else entry.spec.weights.preset
        if preset is not None and plan.main is not None and plan.main.name == entry.node.name:
            raise SupervisionError(
                f"weights={preset!r} gives the main head {entry.node.label!r} weight 0, as it comes last. "
                "Return the main head first, or use weights='halving'."
            )
    if side_weight != 1:
        answers, factor = _answers(plan), weight_at(side_weight, progress)
        for entry in plan.entries:
            entry.weight *= 1 if entry in answers else factor
    if not any(entry.weight for entry in plan.entries) and not weights_move(specs, side_weight):
        raise SupervisionError(
            f"Every head has weight 0 ({listing(entry.name for entry in plan.entries)}). Give one a positive weight."
        )


def weights_move(specs: Sequence[TermSpec], side_weight: Weight) -> bool:
    return callable(side_weight) or any(spec.weights.anneals for spec in specs)


def _answers(plan: Plan) -> set[Entry]:
    """The entries that are no side heads: the main head's, and those of the finest head of each other task."""
    main = plan.main_entries()
    names = {entry.node.name for entry in main}
    tasks: dict[Any, list[Entry]] = {}
    for entry in plan.entries:
        if not entry.is_teacher():
            tasks.setdefault(entry.spec.target, []).append(entry)
    for entries in tasks.values():
        if set(main).isdisjoint(entries):
            names.update(node.name for node in finest([entry.node for entry in entries]))
    return {*main, *(entry for entries in tasks.values() for entry in entries if entry.node.name in names)}


def _starts_at_zero(plan: Plan, plan_at: Callable[[float], Plan]) -> bool:
    """Whether the main head counts for nothing only because its weight has yet to rise."""
    names = {entry.name for entry in plan.entries if plan.main is not None and entry.node.name == plan.main.name}
    if not names or any(entry.weight for entry in plan.entries if entry.name in names):
        return False
    return any(entry.weight for entry in plan_at(1.0).entries if entry.name in names)
