"""Which entries are the main heads of their tasks, and which are side heads."""

from typing import Any

from .._errors import SupervisionError, listing
from ..scoring._entry import Entry
from ._select import finest


def main_heads_of_tasks(entries: list[Entry], main: list[Entry]) -> set[Entry]:
    """The entries that ``side_weight`` spares: the main head's, and those of the finest head of each other task."""
    names = {entry.node.name for entry in main}
    tasks = _by_task(entries)
    for task in (task for task in tasks if set(main).isdisjoint(task)):
        spared = {node.name for node in finest([entry.node for entry in task])}
        if _comes_from_labels_of(task[0], main):
            raise SupervisionError(
                f"The target= of head {task[0].name!r} is made from the main head's labels, so side_weight can't tell "
                "whether that is a side head or a task. For a side head, leave side_weight at 1 and give its term "
                "weights=; for a task, put its labels into the batch."
            )
        if len(spared) > 1:
            raise SupervisionError(
                f"side_weight spares the finest head of each task, but {listing(sorted(spared))} tie for that. Name "
                "one, as with main='-1', or leave side_weight at 1 and give their term weights=."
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
