"""Which cases are for training, which for validation, and which for the test."""

import os
from pathlib import Path
from typing import NamedTuple

from deepsup.recipes._files import (
    IMAGE_SUFFIXES,
    VOLUME_SUFFIXES,
    composed,
    examples,
    read_json,
    say_left_out,
    tell,
)
from deepsup.recipes._layouts import Layout, read_layout
from deepsup.recipes._pairing import Pair
from deepsup.recipes._split_names import warn_of_held_out
from deepsup.recipes._splits import say_what_was_found, split_fold
from deepsup.recipes.segmentation._folders import check_held_out

_KINDS = {2: (IMAGE_SUFFIXES, (*IMAGE_SUFFIXES, ".gif")), 3: (VOLUME_SUFFIXES, VOLUME_SUFFIXES)}
_FOLDS = 5


class Sources(NamedTuple):
    """The settings of ``SegmentationData`` that choose its cases."""

    root: Path | None
    val_root: Path | None
    test_root: Path | None
    images: str | None
    labels: str | None
    fold: int | None
    folds: int | None


def find_splits(sources: Sources, spatial_dims: int) -> Layout:
    """The folder is that of ``root``, or else of the first one that is given."""
    roots = {"train": sources.root, "val": sources.val_root, "test": sources.test_root}
    layouts: dict[str, Layout] = {}
    for split, root in roots.items():
        if root is not None and not root.is_dir():
            raise FileNotFoundError(f"There is no folder {root}. Check {_key(split)}.")
        if root is not None:
            others = [each for name, each in roots.items() if each and name != split and (each != root or layouts)]
            layouts[split] = read_layout(
                root,
                _KINDS[spatial_dims],
                sources.images,
                sources.labels,
                for_test=split == "test",
                other_roots=others,
                advice="If one holds the labels or a split, set data.labels, data.val_root or data.test_root.",
            )
    folder = next(iter(layouts.values())).folder
    splits = layouts.pop("train").splits if "train" in layouts else {}

    for split, layout in layouts.items():
        say_left_out((case.images[0] for case in splits.get(split, ())), f"{_key(split)} takes their place.")
        splits[split] = _part(layout, split)
        check_held_out(splits.get("train", ()), splits[split], _key(split))
    warn_of_held_out(splits.get("train", ()), folder)
    if "train" in splits and "val" not in splits:
        splits["train"], splits["val"] = _fold(splits["train"], folder, sources.fold, sources.folds)
    elif "train" in splits and (sources.fold, sources.folds) != (None, None):
        raise ValueError(
            "data.fold and data.folds split the cases of a data.root that has no validation split. Leave them out, "
            "or point data.images and data.labels at the training cases alone, without a data.val_root."
        )
    say_what_was_found(folder, {split: [case.images[0] for case in cases] for split, cases in splits.items()})
    return Layout(folder, splits)


def _key(split: str) -> str:
    return "data.root" if split == "train" else f"data.{split}_root"


def _part(layout: Layout, split: str) -> list[Pair]:
    """All of a folder, or its split of that name if it has several."""
    if len(layout.splits) == 1:
        return next(iter(layout.splits.values()))
    if split not in layout.splits:
        raise ValueError(
            f"{layout.folder} has the splits {examples(layout.splits)}, and none for {split}. "
            f"Set {_key(split)} to a folder with that split, or without splits."
        )
    tell(f"Of {layout.folder}, {_key(split)} takes the {split} split alone.")
    return layout.splits[split]


def _fold(cases: list[Pair], root: Path, fold: int | None, folds: int | None) -> tuple[list[Pair], list[Pair]]:
    file = _splits_file(root)
    if file is not None and fold is not None:
        return _listed_fold(cases, file, fold, folds)
    if file is not None:
        tell(f"{file} is read only if data.fold is set.")
    folds = folds or _FOLDS
    fold = folds - 1 if fold is None else fold
    if not 0 <= fold < folds or folds < 2:
        raise ValueError(f"data.fold is from 0 to below data.folds, which is 2 or more. They are {fold} and {folds}.")
    if len(cases) < folds:
        raise ValueError(
            f"{root} has {len(cases)} cases. One in {folds} is for validation, so it needs at least {folds}, "
            "or a data.val_root."
        )
    return split_fold(cases, fold, folds)


def _splits_file(root: Path) -> Path | None:
    """nnU-Net writes it among its preprocessed data, in a folder of the data set's name."""
    root = root.absolute()
    homes = [os.environ.get("nnUNet_preprocessed"), root.parent.parent / "nnUNet_preprocessed"]  # noqa: SIM112
    folders = [root, *(Path(home, root.name) for home in homes if home)]
    return next((file for folder in folders if (file := folder / "splits_final.json").is_file()), None)


def _listed_fold(cases: list[Pair], file: Path, fold: int, folds: int | None) -> tuple[list[Pair], list[Pair]]:
    listed = read_json(file)
    if not isinstance(listed, list) or not all(_is_fold(each) for each in listed):
        raise ValueError(f'{file} must be a list of folds, each {{"train": [names], "val": [names]}}. Mend it.')
    if not 0 <= fold < len(listed) or folds not in (None, len(listed)):
        raise ValueError(f"{file} has {len(listed)} folds, numbered from 0. Correct data.fold, and unset data.folds.")
    train, val = ({composed(str(name)) for name in listed[fold][split]} for split in ("train", "val"))
    if unknown := sorted((train | val) - {case.name for case in cases}):
        raise FileNotFoundError(
            f"{file} names {examples(unknown)}, but the cases are {examples(case.name for case in cases)}. "
            "Restore their files, or remove them from the fold."
        )
    tell(f"Fold {fold} is that of {file}.")
    names = train | val
    say_left_out((case.images[0] for case in cases if case.name not in names), f"fold {fold} doesn't name them.")
    return [case for case in cases if case.name in train], [case for case in cases if case.name in val]


def _is_fold(fold: object) -> bool:
    return isinstance(fold, dict) and all(isinstance(fold.get(key), list) and fold[key] for key in ("train", "val"))
