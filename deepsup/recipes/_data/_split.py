"""The one place where cases get their split."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from statistics import mode
from typing import NamedTuple

from deepsup.recipes._data._case import HELD_OUT, Case, in_order
from deepsup.recipes._data._digests import Digests, whole_digest
from deepsup.recipes._data._groups import groups_of
from deepsup.recipes._data.files._folders import examples, say_left_out, warn

FOLDS = 5


class Folding(NamedTuple):
    """``data.fold``, ``data.folds`` and ``data.group``."""

    fold: int | None = None
    folds: int | None = None
    group: str | None = None

    @property
    def is_stated(self) -> bool:
        return self.fold is not None or self.folds is not None

    def every(self) -> slice:
        """Of a sorted list, the part for validation: by default every fifth, at index 4, 9 and so on."""
        folds = FOLDS if self.folds is None else self.folds
        fold = folds - 1 if self.fold is None else self.fold
        if not 0 <= fold < folds or folds < 2:
            raise ValueError(f"data.fold is from 0 to below data.folds, which is 2 or more, not {fold} and {folds}.")
        return slice(fold, None, folds)


def split(
    cases: Sequence[Case], digests: Mapping[str, Digests], folding: Folding, seen: Set[str] = frozenset()
) -> list[Case]:
    """The cases in sorted order, each with its split and its group.

    Where none is stated for validation, a fold of the groups is. No image is left in two splits, and no group of
    ``data.group``: the test keeps it before validation, and validation before training.

    Args:
        seen: The digests of the images that the first weights were trained on. None of them is held out.
    """
    cases = in_order(cases)
    groups, images = groups_of(cases, folding.group), _identities(cases, digests)
    first: dict[str, str] = {}
    for index, (case, image) in enumerate(zip(cases, images, strict=True)):
        if not case.is_held_out:
            twin = first.setdefault(image, groups[index])
            if groups[index] == case.name:  # a copy goes with its twin, unless it has a group to stay with
                groups[index] = twin
    cases = [case._replace(split=case.split or "train", group=group) for case, group in zip(cases, groups, strict=True)]
    image_of = {case.name: image for case, image in zip(cases, images, strict=True)}
    by_split = {name: [case for case in cases if case.split == name] for name in ("train", "val", "test")}

    def without(ours: str, theirs: str) -> None:
        taken = {image_of[case.name] for case in by_split[theirs]}
        shared = {case.group for case in by_split[theirs]} if folding.group is not None else set()
        kept: dict[bool, list[Case]] = {True: [], False: []}
        for case in by_split[ours]:
            kept[image_of[case.name] not in taken and case.group not in shared].append(case)
        if kept[False]:
            names = examples(case.name for case in kept[False])
            what = "image or their group" if shared else "image"
            warn(f"Leaving {len(kept[False]):,} cases out of {ours} ({names}): the {theirs} split has their {what}.")
        by_split[ours] = kept[True]

    if {image_of[case.name] for case in by_split["val"]} == {image_of[case.name] for case in by_split["test"]}:
        by_split["test"] = []  # what chooses the checkpoint is no test
    trained = {case.name for case in cases if digests[case.name].image in seen}
    for name in HELD_OUT:
        if known := [case.images[0] for case in by_split[name] if case.name in trained]:
            say_left_out(known, f"they are of the {name} split, and the first weights were trained on them.")
            if not (others := [case for case in by_split[name] if case.name not in trained]):
                raise ValueError(f"The first weights were trained on the whole {name} split. State another one.")
            by_split[name] = others
    without("val", "test")
    without("train", "test")
    if by_split["train"] and not by_split["val"]:
        by_split["train"], by_split["val"] = _fold(by_split["train"], folding, trained)
    without("train", "val")
    return [case for each in by_split.values() for case in each]


def _identities(cases: Sequence[Case], digests: Mapping[str, Digests]) -> list[str]:
    """Equal for cases whose images have the same bytes. Only those whose samples agree are read whole."""
    counts = Counter(sampled := [digests[case.name].image for case in cases])
    return [whole_digest(case) if counts[each] > 1 else each for case, each in zip(cases, sampled, strict=True)]


def _fold(cases: list[Case], folding: Folding, trained: Set[str]) -> tuple[list[Case], list[Case]]:
    """A classifier's groups are sorted by their commonest class first, so that each class lies on both sides."""
    classes: dict[str | None, list[str]] = defaultdict(list)
    for case in cases:
        classes[case.group].append(case.labels if isinstance(case.labels, str) else "")
    groups, every = sorted(classes, key=lambda group: mode(classes[group])), folding.every()
    if len(groups) < every.step <= len(cases) and any(case.group != case.name for case in cases):
        raise ValueError(
            f"The {len(cases):,} cases lie in {len(groups)} groups ({examples(groups)}), too few to hold out one in "
            f"{every.step}. If a group's cases are unrelated, set data.group=case. Otherwise say what belongs together "
            "with data.group, lower data.folds, or state a validation split."
        )
    if len(groups) < every.step:
        raise ValueError(
            f"One case in {every.step} is for validation, but there are only {len(cases)} to split. Add cases, lower "
            "data.folds, or state a validation split."
        )
    held_out = set(groups[every])
    if held_out & (used := {case.group for case in cases if case.name in trained}):
        unused = [group for group in groups if group not in used]
        if not unused or folding.fold is not None:
            raise ValueError(
                "The first weights were trained on cases of this fold. Leave data.fold as in their run, or state a "
                "validation split that they have not seen."
            )
        held_out = set(unused[:: max(len(unused) // len(held_out), 1)])
    _check_classes(classes, held_out)
    return (
        [case for case in cases if case.group not in held_out],
        [case._replace(split="val") for case in cases if case.group in held_out],
    )


def _check_classes(classes: Mapping[str | None, list[str]], held_out: Set[str | None]) -> None:
    val, train = (
        {name for group, names in classes.items() if (group in held_out) == side for name in names}
        for side in (True, False)
    )
    if untrained := sorted(val - train):
        raise ValueError(
            f"All cases of {examples(map(repr, untrained))} would be held out, and none trained on. Add cases, set "
            "data.group=case if those of a folder are unrelated, or state a validation split."
        )
    if unscored := sorted(train - val):
        warn(f"Validation has no case of {examples(map(repr, unscored))}, as there are too few groups of each.")
