"""The plan of a step in eval mode: that of training, without the heads that it lacks."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from .._errors import NotYetKnown, SupervisionError, describe, listing
from .._nested import is_list_of_one
from .._patterns import find
from .._term import TermSpec
from .._traits import Traits
from .._tree import BARE, Node
from ..scoring._entry import Entry
from ._layout import Layout
from ._plan import Plan, Request, weigh
from ._replay import Replay
from ._select import Selection, default_main, head_names, one, select
from ._untrained import Hints, UntrainedOutput

_NAME_MAIN = "Name the head that the network returns in eval mode: DeepSupervisionLoss(..., main=...)."

_WeightsOf = Callable[[TermSpec, list[Node], float], list[float]]


def make_eval_plan(request: Request, layout: Layout, hints: Hints, *, scoring: bool) -> Plan:
    """The plan of an eval-mode output. Without ``scoring``, as for a prediction, it has only a main head."""
    plan = _replayed(request, layout, scoring) if layout.heads else _untrained(request, hints, scoring)
    if plan.entries or not scoring:
        return plan
    names = listing(head_names(plan.selection.nodes))
    if not (any(spec.takes_losses for spec in request.specs) or all(spec.teacher for spec in request.specs)):
        raise (SupervisionError if layout.heads else NotYetKnown)(
            f"No term scores any of the returned heads: {names}. Widen a term's heads=, set main= to the head that "
            "the network returns in eval mode, or get its side heads with the module's eval_heads=True."
        )
    if hints.needs_loss:
        raise SupervisionError(
            f"There is no loss on the returned heads, {names}: they hold no precomputed loss, and no teacher beside "
            "a student. Don't call the criterion on this output."
        )
    return plan


def _untrained(request: Request, hints: Hints, scoring: bool) -> Plan:
    output = UntrainedOutput(request, hints)
    plan = Plan([], output.selection, False, None, output.lone or _main_of(request, output.selection))
    if scoring:
        output.refuse_unsure_patterns()
        _weigh_for_eval(plan, request, output.weights)
    return plan


def _replayed(request: Request, layout: Layout, scoring: bool) -> Plan:
    replay = Replay(request.nodes, layout, request.main)
    whole = select(replay.nodes, request.specs, strict=False, cut=lambda node, _: replay.stacks.get(node))
    present = whole.without_absent()
    lone = _lone_head(request, present)
    if replay.is_rearranged and not (lone and request.main) and _are_other_heads(present, layout, request):
        replay.ambiguous.append(replay.nodes[0])
    main = lone or (_main_of(request, whole) if replay.is_main_known else _ambiguity(replay.ambiguous[0]))
    plan = Plan([], whole, False, None, main)
    if scoring:
        _refuse_extra_outputs(request, present, replay, layout)
        plan.entries = _entries(plan, request, replay, lone)
    plan.selection = present
    plan.absent = [node for node in whole.scored().values() if node.is_absent and node not in whole.losses]
    return plan


def _entries(plan: Plan, request: Request, replay: Replay, lone: Node | None) -> list[Entry]:
    def weights_of(spec: TermSpec, heads: list[Node], progress: float) -> list[float]:
        if spec.weights.preset is not None and sum(not node.is_absent for node in heads) == 1:
            return [1.0] * len(heads)
        return spec.weights.of(heads, progress, strict=False)

    def is_present(entry: Entry) -> bool:
        teacher = plan.selection.teachers.get(entry.spec)
        return not entry.node.is_absent and not (teacher is not None and teacher.is_absent)

    _weigh_for_eval(plan, request, weights_of)
    for container in replay.ambiguous:
        if not _treats_alike(plan, container):
            raise _ambiguity(container)
    entries = list(filter(is_present, plan.entries))
    if lone is not None and not entries:  # a loss that takes a container whole also gets the tensor that replaces it
        around = [entry for entry in plan.entries if lone.lies_in(entry.node) and entry.spec.teacher is None]
        entries = [
            replace(entry, name=entry.spec.prefix + lone.label, node=lone.read_with(entry.spec.class_dim))
            for entry in around
        ]
    derived = [entry for entry in entries if replay.is_rearranged and entry.is_scored and callable(entry.spec.target)]
    if taught := [entry.name for entry in derived if entry.is_teacher()]:
        raise SupervisionError(
            f"The target= of {listing(taught)} reads the outputs, which in eval mode are fewer, so it would read "
            "another head, or a sample of a bare tensor. Use teacher=, or take these heads out of that term."
        )
    return entries


def _weigh_for_eval(plan: Plan, request: Request, weights_of: _WeightsOf) -> None:
    """Weigh every epoch as the run ends, so that a stale head can't choose the best one; else as it starts."""

    def entries_at(progress: float) -> list[Entry]:
        by_term = zip(request.specs, plan.selection.by_term, strict=True)
        weigh(plan, request, [weights_of(spec, heads, progress) if heads else [] for spec, heads in by_term], progress)
        return plan.entries

    at_end = entries_at(1.0)
    if all(entry.weight for entry in at_end):
        return
    at_start = entries_at(0.0)
    present = [entry for entry in at_end if not entry.node.is_absent]
    if any(entry.weight for entry in [entry for entry in present if plan.is_main(entry.node)] or present):
        plan.entries = at_end
        for entry, first in zip(at_end, at_start, strict=True):
            entry.has_faded = bool(first.weight) and not entry.weight


def _are_other_heads(present: Selection, layout: Layout, request: Request) -> bool:
    """Whether the shapes show that the heads are others than those that they are taken for."""
    shapes = {tuple(head.shape[1:]) for head in layout.heads}
    return layout.target_shape == request.targets.shape() and any(
        node.trained_shape is not None and node.value.shape[1:] in shapes - {tuple(node.trained_shape[1:])}
        for node in present.heads()
    )


def _lone_head(request: Request, present: Selection) -> Node | None:
    """The head, if the output is one tensor. Its tags have the name in ``main=``."""
    root, heads = request.nodes[0].value, present.heads()
    if len(heads) != 1 or not (request.nodes[0].is_leaf or is_list_of_one(root)):
        return None
    if request.main is not None:
        heads[0].returned = None
    return heads[0]


def _main_of(request: Request, selection: Selection) -> Node | SupervisionError | None:
    """An error in its place is raised only for whoever needs the main head."""
    present = selection.without_absent()
    if request.main is not None:
        try:
            return one(present, "main", request.main)
        except SupervisionError as error:
            return error.with_traceback(None)
    if any(spec.takes_losses for spec in request.specs) and selection.losses.issuperset(present.scored().values()):
        return next(iter(find("main", present.nodes)), request.nodes[0])  # the whole output, such as a detector's boxes
    main = default_main(selection) if any(selection.by_term) else None
    if not any(selection.by_term) or (main is not None and main.is_absent):
        return SupervisionError(
            f"The main head is not among those returned: {listing(head_names(present.nodes))}. {_NAME_MAIN}"
        )
    return main


def _refuse_extra_outputs(request: Request, present: Selection, replay: Replay, layout: Layout) -> None:
    """Eval mode may return more than heads, such as probabilities, features or decoded boxes."""
    gone = layout.earlier - {node.name for node in replay.nodes if node not in replay.extras}
    for term, spec, heads in zip(request.terms, request.specs, present.by_term, strict=True):
        traits = Traits(term.loss)
        has_classes = traits.takes_labels or traits.activation == "softmax"
        for node in () if spec.takes_losses else heads:
            if node.name not in gone if node in replay.extras else has_classes and _has_other_channels(node):
                raise SupervisionError(
                    f"Eval mode returns {describe(node.value)} as {node.label!r}, which training did not, and that "
                    "would be scored as a head. Choose the heads with heads=, name the main one with main=, or have "
                    "the module's infer return them as in training."
                )


def _has_other_channels(node: Node) -> bool:
    shape = node.ordered(node.trained_shape or ())
    is_known = node.is_leaf and len(shape) > 1 and shape[1] > 0
    return is_known and shape[:1] != shape[1:] and shape[1] != node.shape[1]  # (B, B) compares the samples


def _treats_alike(plan: Plan, container: Node) -> bool:
    """Whether it makes no difference which of the container's heads were returned."""
    inside = [node for node in plan.selection.heads() if container.path is BARE or node.lies_in(container)]
    terms: dict[str, list[tuple[TermSpec, float]]] = defaultdict(list)
    for entry in plan.entries:
        terms[entry.node.name].append((entry.spec, entry.weight))
    first, *others = (terms[node.name] for node in inside)
    is_given = any(spec.rescale == "given" for spec, _ in first)
    return not is_given and all(each == first for each in others)


def _ambiguity(container: Node) -> SupervisionError:
    where = "" if container.name == "main" else f" under {container.name!r}"
    return SupervisionError(
        f"Eval mode returns fewer heads than training{where}, and it is not known which. {_NAME_MAIN} If that is "
        "neither the first nor the last, leave None in the other heads' places."
    )
