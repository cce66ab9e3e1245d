"""The plan of a step in eval mode: the weights of the heads that came, and a word wherever those rest on a guess."""

from collections.abc import Sequence
from typing import Any

from .._errors import NotYetKnown, SupervisionError, listing
from .._patterns import EVERYTHING, as_index, covered, find
from .._tree import Node, Path
from ..scoring._entry import Entry
from ._layout import Layout
from ._plan import Plan, Request, checked_default_main, weighed
from ._replay import EvalNames, Hints
from ._select import Selection, head_names, names_a_side_head, one

_NAME_MAIN = "Name the head that the network returns in eval mode: DeepSupervisionLoss(..., main=...)."
_TRAIN_FIRST = "Run one training step first, or load the module's checkpoint."


def make_eval_plan(request: Request, layout: Layout, hints: Hints) -> Plan:
    """Weights stand as at progress 0, so that losses compare from epoch to epoch."""
    names = EvalNames(request, layout, hints, scoring=True)
    return _unscored(request, names) if names.is_passed_over else _EvalPlanner(request, names).plan()


def plan_answer(request: Request, layout: Layout, hints: Hints) -> Plan:
    """The heads of an output that is not to be scored."""
    return _unscored(request, EvalNames(request, layout, hints, scoring=False))


def _unscored(request: Request, names: EvalNames) -> Plan:
    return Plan([], names.selection, False, None, _main_of(request, names), request.doubts, names.absent())


class _EvalPlanner:
    def __init__(self, request: Request, names: EvalNames) -> None:
        self._request, self._names = request, names
        self._main = _main_of(request, names)

    def plan(self) -> Plan:
        request, names = self._request, self._names
        for spec in request.specs if request.main is not None or not names.alone else ():
            self._doubt_patterns("heads", spec.heads, names.selection.nodes)
            self._doubt_patterns("exclude", spec.exclude, names.selection.nodes)
        plan = self._at(0.0)
        if any(self._outcome(other) != self._outcome(names.selection) for other in names.other_readings()):
            fix = _NAME_MAIN if request.main is None else "main= does not tell; leave None in the other heads' places."
            request.warn(
                "Fewer heads came in eval mode than in training, and which they are changes their weight or term. "
                f"They are taken as they came: {listing(head_names(names.selection.nodes))}. {fix}"
            )
        self._doubt_entries([entry for entry in plan.entries if entry.weight])
        if not any(entry.weight for entry in plan.entries):  # they may only start at 0
            plan = self._at(1.0)
        if not any(entry.weight for entry in plan.entries):
            request.warn("Every head of eval mode has weight 0, so the loss there is always 0. Change weights=.")
        elif isinstance(self._main, Node) and _weights_of(self._main, plan) == {0} != _weights_of(
            self._main, self._at(1.0)
        ):
            request.warn(
                f"Eval mode weighs as at progress 0, where the main head {self._main.label!r} has weight 0, so the "
                "loss there leaves it out. Start its weights= above 0."
            )
        return plan

    def _at(self, progress: float) -> Plan:
        plan = Plan([], self._names.selection, False, None, self._main, self._request.doubts, self._names.absent())
        return weighed(plan, self._request, self._all_weights(plan.selection, progress), progress)

    def _outcome(self, selection: Selection) -> Any:
        try:
            return [[node.label for node in heads] for heads in selection.by_term], self._all_weights(selection, 0.0)
        except SupervisionError:
            return None

    def _all_weights(self, selection: Selection, progress: float) -> list[list[float]]:
        return [self._weights(i, heads, progress) if heads else [] for i, heads in enumerate(selection.by_term)]

    def _weights(self, term: int, nodes: list[Node], progress: float) -> list[float]:
        """From a list, each head takes the weight at its place in training."""
        names, main, spec = self._names, self._request.main, self._request.specs[term]
        listed = spec.weights.listed(progress)
        if listed is None:
            self._doubt_patterns("weights", spec.weights.patterns, nodes)
            return spec.weights.of(nodes, progress, strict=False)
        trained = names.in_training(term)
        places = {name: i for i, name in enumerate(trained)} if len(trained) == len(listed) else {}
        if all(node.name in places for node in nodes):
            return [listed[places[node.name]] for node in nodes]
        if len(nodes) >= len(listed):
            return spec.weights.of(nodes, progress, strict=False)
        if main is None and (names.alone or [node.name for node in nodes] == ["0"]):
            if len(set(listed)) > 1 and not (names.is_wrapped_output or any(True for _ in names.other_readings())):
                self._request.warn(f"One head came in eval mode, and takes the first weight of the list. {_NAME_MAIN}")
            return listed[:1]
        if (
            main is not None
            and names.alone
            and spec.takes_all
            and (place := spec.weights.position_of(main)) is not None
        ):
            return [listed[place]]
        raise NotYetKnown(
            f"Got {len(listed)} weights for {len(nodes)} heads ({listing(node.label for node in nodes)}) in eval mode, "
            "and no training step has shown their places in the list. Give weights= as a dict by name, run one "
            "training step first, or load the module's checkpoint."
        )

    def _doubt_entries(self, entries: list[Entry]) -> None:
        """Eval mode may return more than heads, such as probabilities or features, or less than a teacher reads."""
        names, warn = self._names, self._request.warn
        if strangers := [entry.node.label for entry in entries if names.is_stranger(entry)]:
            warn(
                f"Eval mode returns {listing(strangers)}, which training did not, or with other classes, and that is "
                "scored as a head. Choose the heads with heads=, or leave it out in the module's infer."
            )
        derived = [entry for entry in entries if callable(entry.spec.target)]
        if names.lacks_places and (taught := [entry.name for entry in derived if entry.is_teacher()]):
            warn(
                f"The target= of {listing(taught)} reads the outputs, which in eval mode are fewer, so it may read "
                "another head, or a sample of a bare tensor. Take the main head out of that term with exclude=."
            )

    def _doubt_patterns(self, argument: str, patterns: Sequence[str], nodes: list[Node]) -> None:
        """Before training, a pattern may mean a head that came under another name."""
        names, main = self._names, self._request.main
        if names.knows_training or names.is_wrapped_output:
            return
        patterns = [pattern for pattern in patterns if pattern not in EVERYTHING and not names_a_side_head(pattern)]
        if names.alone and main is not None:
            unsure = [p for p in patterns if not covered(p, nodes) and _may_match(p, nodes[0].path)]
            if unsure and argument == "weights" and all(level.listed for level in nodes[0].path):
                raise NotYetKnown(
                    f"Can't tell whether the weight of {unsure[0]!r} applies to the main head {nodes[0].name!r}, "
                    "which came alone. Count from the same end in main and in weights."
                )
        elif names.alone:
            unsure = [] if "main" in patterns else patterns
        else:
            unsure = [p for p in patterns if not covered(p, nodes) and _counts_from_another_end(p, main)]
        if unsure:
            self._request.warn(
                f"No training step has shown whether {listing(unsure)} in {argument}= means a head that came in "
                f"eval mode. {_NAME_MAIN if main is None else _TRAIN_FIRST}"
            )


def _main_of(request: Request, names: EvalNames) -> Node | SupervisionError | None:
    selection, main = names.selection, request.main
    if names.alone:
        return selection.nodes[0]
    if main is None and selection.losses.issuperset(selection.scored().values()):  # a loss is no answer
        return find("main", selection.nodes)[0]  # or else the whole output, such as a detector's boxes
    if main is None:
        return checked_default_main(selection, request.warn)
    if not find(main, selection.nodes) and len(hits := find(main, selection.as_they_came().nodes)) == 1:
        return next(node for node in selection.nodes if node.label == hits[0].name and node.value is hits[0].value)
    try:
        return one(selection, "main", main)
    except SupervisionError as error:
        return error.with_traceback(None)


def _weights_of(head: Node, plan: Plan) -> set[float]:
    return {entry.weight for entry in plan.entries if entry.node.name == head.name}


def _counts_from_another_end(pattern: str, main: str | None) -> bool:
    """Whether the pattern has a position that a shorter list, which keeps the main head's end, would shift."""
    ends = (main or "").split("/")
    indices = [(depth, as_index(level)) for depth, level in enumerate(pattern.split("/"))]
    return any(ends[depth : depth + 1] != ["-1" if i < 0 else "0"] for depth, i in indices if i is not None)


def _may_match(pattern: str, assumed: Path) -> bool:
    """A head assumed to be '-1' may or may not be head '3', and head 'fuse' may be the last."""
    for text, level in zip(pattern.split("/"), assumed, strict=False):
        index = as_index(text)
        counts_from_end = index is not None and index < 0
        if "*" not in text and text != level.key and counts_from_end == (level.from_end < 0):
            return False
    return True
