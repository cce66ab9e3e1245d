"""A module's ``metrics``: those of the main head and those of each task, and which heads they score."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torchmetrics import Metric, MetricCollection

from ...supervision._errors import SupervisionError, listing
from ...supervision._patterns import covered
from ...supervision._tree import Node
from ...supervision.planning._plan import Plan
from ...supervision.planning._select import finest, names_a_side_head
from ._monai import MonaiMetric, is_monais

MAIN = ""  # in place of a pattern, for the metrics that have none
_SEVERAL = (Mapping, Sequence, MetricCollection)


class _Monais(Protocol):
    def aggregate(self) -> Any: ...


_Named = Mapping[str, Metric | _Monais]
Metrics = Metric | _Monais | MetricCollection | _Named | Sequence[Metric | _Monais] | Mapping[Any, _Named | Metric]


def by_task(metrics: Metrics | None) -> dict[str, MetricCollection]:
    """The metrics under each pattern. In a dict, a value that holds several is a task's."""
    given: dict[str, Any] = {MAIN: metrics}
    if isinstance(metrics, Mapping):
        tasks = {str(key): value for key, value in metrics.items() if isinstance(value, _SEVERAL)}
        given = {MAIN: {key: value for key, value in metrics.items() if str(key) not in tasks}, **tasks}
    found = {task: each for task, members in given.items() if (each := _as_collection(members)) is not None}
    names = Counter(name for collection in found.values() for name in collection)
    if twice := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"Several tasks have a metric named {listing(twice)}, which is its tag. Name them apart.")
    return found


def checked(metrics: Metrics | None) -> Metrics | None:
    """The checked metrics: as one collection, unless some are for a task."""
    tasks = by_task(metrics)
    return metrics if tasks.keys() - {MAIN} else tasks.get(MAIN)


def _as_collection(metrics: Any) -> MetricCollection | None:
    if metrics is None or isinstance(metrics, MetricCollection):
        return metrics
    members: Any = dict(metrics) if isinstance(metrics, Mapping) else [metrics] if is_monais(metrics) else metrics
    if isinstance(members, Sequence) and any(map(is_monais, members)):
        if len(named := {type(member).__name__: member for member in members}) < len(members):
            raise ValueError("Two of the metrics are of one class. Give them as a dict, with a name for each.")
        members = named
    if isinstance(members, dict):
        members = {name: MonaiMetric(member) if is_monais(member) else member for name, member in members.items()}
    return MetricCollection(members, compute_groups=False) if isinstance(members, Metric) or members else None


def heads_by_task(tasks: Mapping[str, MetricCollection], plan: Plan, further: Sequence[Node]) -> dict[str, list[Node]]:
    """The heads that each task's metrics score: first its main head, then those of ``further`` that belong to it."""
    scored = list(plan.selection.scored().values())
    members = {task: _covered(task, scored) or _covered(task, plan.selection.heads()) for task in tasks if task != MAIN}
    leads = {task: _main_head(task, nodes, plan) for task, nodes in members.items()}
    names = {task: {node.name for node in nodes} for task, nodes in members.items()}
    if MAIN in tasks:
        leads = {MAIN: plan.require_main(), **leads}
        _refuse_names_of_other_tasks(list(tasks[MAIN].keys()), plan)
        of_others = set().union(*(each for each in names.values() if leads[MAIN].name not in each))
        names[MAIN] = {node.name for node in further} - of_others
    return {task: [lead, *(node for node in further if node.name in names[task])] for task, lead in leads.items()}


def _refuse_names_of_other_tasks(names: list[Any], plan: Plan) -> None:
    """``{"depth": metric}`` would log the main head's score under the name of another."""
    targets = [entry.spec.target for entry in plan.main_entries()]
    others = [entry for entry in plan.entries if entry.spec.target not in targets and not entry.is_teacher()]
    for name in names:
        if targets and any(entry.node.name == name or entry.node.name.startswith(f"{name}/") for entry in others):
            raise SupervisionError(
                f"The metric {name!r} would score the main head, and is named like a head of another task. "
                f"To score that, write metrics={{{name!r}: {{'<name>': metric}}}}; or else rename it."
            )


def _covered(pattern: str, nodes: list[Node]) -> list[Node]:
    """The nodes that the pattern matches, by the names of training, or by those that eval mode shows."""
    return [nodes[i] for i in covered(pattern, nodes) or covered(pattern, [node.as_returned() for node in nodes])]


def _main_head(pattern: str, nodes: list[Node], plan: Plan) -> Node:
    if not nodes:
        found = listing(node.label for node in plan.selection.heads())
        raise SupervisionError(f"The pattern {pattern!r} in metrics matches none of the heads of eval mode, {found}.")
    candidates = list(filter(plan.is_main, nodes)) or [node for node in nodes if not names_a_side_head(node.name)]
    first, *tied = finest(candidates or nodes)
    if tied:
        raise SupervisionError(
            f"The metrics under {pattern!r} score its finest head, but {listing(n.label for n in (first, *tied))} tie "
            "for that. Narrow the pattern to one of them."
        )
    return first
