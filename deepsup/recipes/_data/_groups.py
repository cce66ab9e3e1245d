"""Which cases belong on one side of a split."""

import re
from collections.abc import Sequence

from deepsup.recipes._data._case import Case
from deepsup.recipes._data.files._folders import examples, split_of

_AUGMENTED = re.compile(r"(.+)\.rf\.[0-9a-f]{16,}\.")  # Roboflow's variants of one image


def groups_of(cases: Sequence[Case], rule: str | None) -> list[str]:
    """Each case's group, by ``data.group``. Without that it is the reader's, or else by the folders."""
    if rule is None:
        own = [case.group or ((copy := _AUGMENTED.match(case.name)) and copy[1]) for case in cases]
        return [each or group for each, group in zip(own, _by_folders(cases), strict=True)]
    if rule == "case":
        return [case.name for case in cases]
    if rule == "folder":
        return [folder or case.name for case, folder in zip(cases, _folders_of(cases), strict=True)]
    if any(rule.lower() in (case.row or ()) for case in cases):
        found = [(case.row or {}).get(rule.lower()) for case in cases]
    else:
        try:
            pattern = re.compile(rule)
        except re.error as error:
            raise ValueError(f"data.group={rule} is no valid regular expression ({error}). Correct it.") from None
        found = [(match := pattern.search(case.name)) and match[0] for case in cases]
    if lone := [case.name for case, group in zip(cases, found, strict=True) if not group and not case.is_held_out]:
        raise ValueError(
            f"data.group={rule} gives no group for {examples(lone)}. It is folder, case, a column of a CSV file, or a "
            r"""regular expression that matches a part of each case's name, as in "data.group='patient\d+'"."""
        )
    return [group or case.name for case, group in zip(cases, found, strict=True)]


def _folders_of(cases: Sequence[Case]) -> list[str]:
    """Each case's folder.

    The class's own is left out, if every case lies in one. Else a patient's folder may just be named like a class.
    """
    folders = [case.name.split("/")[:-1] for case in cases]
    if all(
        isinstance(case.labels, str) and case.labels in parts
        for case, parts in zip(cases, folders, strict=True)
        if not case.is_held_out
    ):
        for case, parts in zip(cases, folders, strict=True):
            if case.labels in parts:
                parts.remove(case.labels)
    return ["/".join(parts) for parts in folders]


def _by_folders(cases: Sequence[Case]) -> list[str]:
    """The topmost level that has several folders, of those that are named for no split and no class."""
    places = [
        (case.split if case.is_held_out else None, each) for case, each in zip(cases, _folders_of(cases), strict=True)
    ]
    groups: dict[tuple[str | None, str], str] = {}
    for split in {split for split, _ in places}:
        levels = {
            folder: [part for part in folder.split("/") if part and not split_of(part)]
            for own, folder in set(places)
            if own == split
        }
        for depth in range(max(map(len, levels.values()))):
            named = {folder: parts[depth] for folder, parts in levels.items() if len(parts) > depth}
            if len(set(named.values())) > 1:
                groups |= {(split, folder): f"{split}/{name}" if split else name for folder, name in named.items()}
                break
    return [groups.get(place, case.name) for place, case in zip(places, cases, strict=True)]
