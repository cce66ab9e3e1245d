"""Which cases belong on one side of a split."""

import re
from collections.abc import Sequence

from deepsup.recipes._data._case import Case
from deepsup.recipes._data._split_names import split_in
from deepsup.recipes._data.files._folders import examples


def groups_of(cases: Sequence[Case], rule: str | None) -> list[str]:
    """Each case's group, by ``data.group``. Without that it is the reader's, or else by the folders."""
    if rule is None:
        return [case.group or group for case, group in zip(cases, _by_folders(cases), strict=True)]
    if rule == "case":
        return [case.name for case in cases]
    if rule == "folder":
        folders = ([part for part in case.name.split("/")[:-1] if part != case.labels] for case in cases)
        return ["/".join(parts) or case.name for case, parts in zip(cases, folders, strict=True)]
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


def _by_folders(cases: Sequence[Case]) -> list[str]:
    """The topmost level that has several folders, of those that are named for no split and no class."""
    classes = {case.labels for case in cases if isinstance(case.labels, str)}
    places = [(case.split if case.is_held_out else None, case.name.rpartition("/")[0]) for case in cases]
    groups: dict[tuple[str | None, str], str] = {}
    for split in {split for split, _ in places}:
        levels = {
            folder: [part for part in folder.split("/") if part and part not in classes and not split_in(part)]
            for own, folder in set(places)
            if own == split
        }
        for depth in range(max(map(len, levels.values()))):
            named = {folder: parts[depth] for folder, parts in levels.items() if len(parts) > depth}
            if len(set(named.values())) > 1:
                groups |= {(split, folder): f"{split}/{name}" if split else name for folder, name in named.items()}
                break
    return [groups.get(place, case.name) for place, case in zip(places, cases, strict=True)]
