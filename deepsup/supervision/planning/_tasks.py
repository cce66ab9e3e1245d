"""Which entries answer a task, and which are side heads."""

import re
from collections.abc import Iterator
from typing import Any

from .._errors import Warn
from .._tree import Node, resolution
from ..scoring._entry import Entry
from ._select import Selection, finest

_ANSWER_NAME = re.compile(r"(^|/)(out|output|final|fuse|fused|logits|pred)$")
_FAR_MORE = 2  # the weights of two tasks also make up for the sizes of their losses


def answers(entries: list[Entry], main: list[Entry], warn: Warn) -> set[Entry]:
    """The entries that are no side heads: the main head's, and those of the finest head of each other task."""
    names = {entry.node.name for entry in main}
    tasks = _by_task(entries)
    for task in (task for task in tasks if set(main).isdisjoint(task)):
        spared = {node.name for node in finest([entry.node for entry in task])}
        names |= spared
        if _comes_from_labels_of(task[0], main):
            warn(
                f"The target= of head {task[0].name!r} is made from the main head's labels, and counts as a task of "
                "its own, which side_weight spares. For a side head, leave side_weight at 1 and give its term "
                "weights=; for a task, put its labels into the batch."
            )
        elif len(spared) > 1:
            warn(
                f"side_weight spares the finest head of each task, and {task[0].name!r} ties with others of its task, "
                "so all of them are spared. Leave side_weight at 1, and give that term weights=."
            )
    return {*main, *(entry for task in tasks for entry in task if entry.node.name in names)}


def rivals(main: Node, selection: Selection, entries: list[Entry], *, of_other_tasks: bool = True) -> Iterator[str]:
    """The heads that look more like the answer than a main head that nobody stated: by their name, or their weight."""
    if main.name == "main" or main.name.startswith("main/") or _ANSWER_NAME.search(main.name):
        return
    tied = {name for name, node in selection.scored().items() if resolution(node) == resolution(main)} - {main.name}
    yield from (name for name in sorted(tied) if _ANSWER_NAME.search(name))
    own = [entry for entry in entries if entry.node.name == main.name]
    for task in _by_task(entries) if tied else ():
        weight_of = {name: sum(e.weight for e in task if e.node.name == name) for name in (main.name, *sorted(tied))}
        if not set(own).isdisjoint(task):
            yield from (name for name, weight in weight_of.items() if weight > weight_of[main.name])
    tasks = _by_task(entries) if of_other_tasks and len({entry.term for entry in entries}) > 1 else []
    weights = [(sum(entry.weight for entry in task), not set(own).isdisjoint(task)) for task in tasks]
    own_weight = sum(weight for weight, is_own in weights if is_own)
    for task, (weight, is_own) in zip(tasks, weights, strict=True):
        if not is_own and weight > _FAR_MORE * own_weight > 0:
            yield task[0].node.name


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
