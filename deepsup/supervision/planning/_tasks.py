"""Which entries are the main heads of their tasks, and what the side heads weigh beside them."""

from typing import Any

from .._errors import SupervisionError, listing
from .._weights import SideWeights, weight_at
from ..scoring._entry import Entry
from ._select import finest


def weigh_side_heads(entries: list[Entry], main: list[Entry], sides: SideWeights, progress: float) -> None:
    """Scale each task's side heads to their share of its main head's weight, and then by the common factor."""
    tasks = _by_task(entries)
    spared, factor = _main_heads_of_tasks(tasks, main), weight_at(sides.factor, progress)
    for task in [entries] if sides.share is None else _with_students(tasks, entries, main):
        side_heads, scale = [entry for entry in task if entry not in spared], factor
        if sides.share is not None and (total := sum(entry.weight for entry in side_heads)):
            scale *= weight_at(sides.share, progress) * _weight_to_share(task, spared) / total
        for entry in side_heads:
            entry.weight *= scale


def _weight_to_share(task: list[Entry], spared: set[Entry]) -> float:
    main = [entry for entry in task if entry in spared]
    weight = sum(entry.weight for entry in main)
    if not weight and task[0].targets.training and all(entry.spec.weights.are_fixed for entry in main):
        raise SupervisionError(
            f"side_share would turn off all of {listing(entry.name for entry in task)}, as their main head has weight "
            "0 or no term. Give it a weight, name another with main=, or leave side_share unset."
        )
    return weight


def _with_students(tasks: list[list[Entry]], entries: list[Entry], main: list[Entry]) -> list[list[Entry]]:
    """An entry with a teacher joins the task that scores its head, or else the main head's."""
    tasks = [list(task) for task in tasks] or [[]]
    of_main = next((task for task in tasks if not set(main).isdisjoint(task)), tasks[0])
    by_head = {entry.node.name: task for task in reversed(tasks) for entry in task}
    for entry in filter(Entry.is_teacher, entries):
        by_head.get(entry.node.name, of_main).append(entry)
    return tasks


def _main_heads_of_tasks(tasks: list[list[Entry]], main: list[Entry]) -> set[Entry]:
    """The main head's entries, and those of the finest head of each other task."""
    names = {entry.node.name for entry in main}
    for task in (task for task in tasks if set(main).isdisjoint(task)):
        spared = {node.name for node in finest([entry.node for entry in task])}
        if _comes_from_labels_of(task[0], main):
            raise SupervisionError(
                f"The target= of head {task[0].name!r} is made from the main head's labels, so side_weight and "
                "side_share can't tell whether that is a side head or a task. For a side head, leave them unset and "
                "give its term weights=; for a task, put its labels into the batch."
            )
        if len(spared) > 1:
            raise SupervisionError(
                f"side_weight and side_share spare the finest head of each task, but {listing(sorted(spared))} tie "
                "for that. Name one, as with main='-1', or leave them unset and give their term weights=."
            )
        names |= spared
    return {*main, *(entry for task in tasks for entry in task if entry.node.name in names)}


def _by_task(entries: list[Entry]) -> list[list[Entry]]:
    """Grouped by target, without teachers. A callable that only picks a tensor joins those that name it."""
    tasks: dict[Any, list[Entry]] = {}
    by_tensor: dict[int, Any] = {}
    has_callables = any(callable(entry.spec.target) for entry in entries)
    for entry in sorted(entries, key=lambda entry: callable(entry.spec.target)):
        task = entry.spec.target
        if has_callables and (tensor := entry.targets.reads(task).returns) is not None:
            first = by_tensor.setdefault(tensor, task)
            task = first if callable(task) else task
        if not entry.is_teacher():
            tasks.setdefault(task, []).append(entry)
    return list(tasks.values())


def _comes_from_labels_of(entry: Entry, main: list[Entry]) -> bool:
    read = entry.targets.reads(entry.spec.target).targets if callable(entry.spec.target) else frozenset()
    return len(read) == 1 and any(read == other.targets.reads(other.spec.target).targets for other in main)
