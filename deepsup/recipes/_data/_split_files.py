"""Splits that a data set states in files: nnU-Net's ``splits_final.json``, lists of names, and a CSV column."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path

from deepsup.recipes._data._case import Case
from deepsup.recipes._data._groups import groups_of
from deepsup.recipes._data._lookup import CaseIndex
from deepsup.recipes._data._split import Folding
from deepsup.recipes._data._split_names import split_in
from deepsup.recipes._data.files._finding import match_files
from deepsup.recipes._data.files._folders import (
    IMAGE_SUFFIXES,
    VOLUME_SUFFIXES,
    examples,
    files_below,
    folded,
    parts_of,
    say_left_out,
    split_of,
    stem_of,
    tell,
    warn,
)
from deepsup.recipes._data.files._text import read_json, read_table, read_text

VOC_LISTS = "ImageSets/Segmentation/*.txt"
_IMAGES, _WORDS_TRIED = IMAGE_SUFFIXES + VOLUME_SUFFIXES, 1000
_OF_A_RUN = ["name", "split", "group"]  # the header of its cases.csv


class SplitFiles:
    """Each method takes a data set's cases, and returns them with the splits that one kind of file states.

    What is held out already stays so, and a split that has cases gets no more.

    Args:
        is_narrowed: The user has chosen among the cases, so a file may name others.
    """

    def __init__(self, folder: Path, folding: Folding, *, is_narrowed: bool) -> None:
        self._folder, self._folding, self._is_narrowed = folder, folding, is_narrowed

    def by_all(self, cases: list[Case], *, may_fold: bool) -> list[Case]:
        """All kinds of file in turn. A stated fold is of all cases but the test's, so it ignores a validation list."""
        if may_fold and (file := self._folder / "cases.csv").is_file() and (rows := _rows_of_a_run(file)):
            return self._by_a_run(self._with_rows(cases), rows, file)
        splits = ("test",) if self._folding.is_stated else ("train", "val", "test")
        # Where the labels are not files, a CSV file holds them, and its names count from another folder.
        kinds = ("*.txt", VOC_LISTS, "*.csv")[: 2 + isinstance(cases[0].labels, Path)]
        cases = self.by_column(self._with_rows(cases), splits)
        if may_fold and self.nnunet_file() is not None and all(case.split != "val" for case in cases):
            return self.by_nnunet(self.by_lists(cases, kinds, ["test"]))
        return self.by_lists(cases, kinds, splits)

    def _by_a_run(self, cases: list[Case], rows: Mapping[str, str], file: Path) -> list[Case]:
        """A run's own table names its cases exactly. A new case goes with its group, and else to training."""
        if self._folding.is_stated:
            raise ValueError(f"{file} states the split. Leave data.fold and data.folds out, or remove that file.")
        groups = groups_of(cases, self._folding.group)
        sides = {group: rows[case.name] for case, group in zip(cases, groups, strict=True) if case.name in rows}
        tell(f"The splits are those of {file}.")
        return [
            case._replace(split=rows.get(case.name) or case.split or sides.get(group), group=group)
            for case, group in zip(cases, groups, strict=True)
        ]

    def by_column(self, cases: list[Case], splits: Sequence[str]) -> list[Case]:
        cells = [None if case.is_held_out else (case.row or {}).get("split") for case in cases]
        named = {cell: split_in(cell) for cell in set(cells) if cell}
        if odd := sorted(cell for cell, split in named.items() if split is None):
            raise ValueError(
                f"The column 'split' in {self._folder} holds {examples(odd)}. Write train, val or test in it, or "
                "rename it."
            )
        found = [named.get(cell or "") for cell in cells]
        if len({split for case, split in zip(cases, found, strict=True) if not case.is_held_out}) < 2:
            return cases
        wanted = set(splits) - {case.split for case in cases}
        return [case._replace(split=each) if each in wanted else case for case, each in zip(cases, found, strict=True)]

    def by_lists(self, cases: list[Case], patterns: Iterable[str], splits: Sequence[str]) -> list[Case]:
        """``train.txt`` goes before ``train_aug.txt``. A list that names all of the cases has no effect."""
        wanted = set(splits) - {case.split for case in cases if case.is_held_out}
        files = [file for each in patterns for file in match_files(self._folder, each) if split_in(file.stem) in wanted]
        if not files:
            return cases
        index = CaseIndex([case for case in cases if not case.is_held_out])
        lists: dict[str, dict[Path, dict[str, list[str]]]] = defaultdict(dict)
        for file in files:
            found = {name: index.find_in_line(name, file) for name in _names_in(file, index)}
            if not (count := len({case for each in found.values() for case in each})):
                if found and split_of(file.stem) in ("val", "test"):
                    self._pass_over(file, cases, {split_of(file.stem)})
            elif count < len(index):
                lists[str(split_in(file.stem))][file] = found
        named: dict[str, set[str]] = {}
        for split, found_by_file in lists.items():
            exact = [file for file in found_by_file if split_of(file.stem) and "train" in lists]
            if len(chosen := exact or list(found_by_file)) > 1:
                raise ValueError(
                    f"{chosen[0].parent} has several lists for {split}: {examples(file.name for file in chosen)}. "
                    f"Put the cases that are meant into one {split}.txt, and move the other lists away."
                )
            named[split] = self._cases_of(found_by_file[chosen[0]], chosen[0])
            tell(f"The {split} split is that of {chosen[0]}.")
        return _assigned(cases, named)

    def by_nnunet(self, cases: list[Case]) -> list[Case]:
        if (file := self.nnunet_file()) is None:
            return cases
        folds, fold = read_json(file), self._folding.fold or 0
        if not isinstance(folds, list) or not all(map(_is_fold, folds)):
            raise ValueError(f'{file} must be a list of folds, each {{"train": [names], "val": [names]}}. Fix it.')
        if not 0 <= fold < len(folds) or self._folding.folds not in (None, len(folds)):
            raise ValueError(f"{file} has {len(folds)} folds, from 0. Correct data.fold, and unset data.folds.")
        index = CaseIndex([case for case in cases if not case.is_held_out])
        tell(f"Fold {fold} is that of {file}.")
        found = {key: {str(name): index.find(str(name), file) for name in folds[fold][key]} for key in ("train", "val")}
        return _assigned(cases, {split: self._cases_of(each, file) for split, each in found.items()})

    def nnunet_file(self) -> Path | None:
        """nnU-Net writes it among its preprocessed data, in a folder of the data set's name."""
        root = self._folder.absolute()
        homes = [os.environ.get("nnUNet_preprocessed"), root.parent.parent / "nnUNet_preprocessed"]  # noqa: SIM112
        folders = [root, *(Path(home, root.name) for home in homes if home)]
        return next((file for folder in folders if (file := folder / "splits_final.json").is_file()), None)

    def _cases_of(self, found: Mapping[str, Sequence[str]], file: Path) -> set[str]:
        if not self._is_narrowed and (unknown := [name for name, cases in found.items() if not cases]):
            raise FileNotFoundError(
                f"{file} names {examples(unknown)}, without an image and labels in {self._folder}. Restore their "
                "files, or remove them from it."
            )
        return {case for cases in found.values() for case in cases}

    def _pass_over(self, file: Path, cases: list[Case], splits: Set[str | None]) -> None:
        """Refuse a file that holds cases out and names none of ours: if they are misspelled, they would be trained on.

        Only test images that are there without labels explain it.
        """
        is_explained = "val" not in splits and ("test" not in splits or _names_other_images(file, self._folder, cases))
        if not (is_explained or self._is_narrowed):
            raise ValueError(
                f"{file} states a {'validation' if 'val' in splits else 'test'} split, but names none of the cases, "
                f"such as {cases[0].name}. Write their names in it, or move it away."
            )
        warn(f"{file} names none of the cases, such as {cases[0].name}, so it is not used.")

    def _with_rows(self, cases: list[Case]) -> list[Case]:
        """The cases with their rows of the tables that have a column ``split``, or that of ``data.group``."""
        wanted = {"split", (self._folding.group or "split").lower()}
        rows: dict[str, dict[str, str]] = defaultdict(dict)
        wanted -= {*(cases[0].row or ())}  # from the table of labels
        for file in match_files(self._folder, "*.csv") if wanted else ():
            header, *lines = [cells for _, cells in read_table(file)] or [[]]
            if lines and header != _OF_A_RUN and wanted & set(header := [cell.lower() for cell in header]):
                index = CaseIndex(cases)
                column = index.column_of(lines)
                found = [
                    (name, cells) for cells in lines if len(cells) > column for name in index.find(cells[column], file)
                ]
                for name, cells in found:
                    rows[name].update(zip(header, cells, strict=False))
                if not found:
                    splits = (dict(zip(header, cells, strict=False)).get("split", "") for cells in lines)
                    self._pass_over(file, cases, set(map(split_in, splits)))
        return [c._replace(row={**(c.row or {}), **rows[c.name]}) if c.name in rows else c for c in cases]


def _names_other_images(file: Path, folder: Path, cases: list[Case]) -> bool:
    """Whether a word in the file is the name, or its first words, of an image below ``folder`` of no case."""
    words = (parts_of(word) for word in re.split(r"""[\s,;|"']+""", read_text(file))[:_WORDS_TRIED])
    starts = tuple({folded(stem_of(Path(parts[-1]))) + end for parts in words if parts for end in "._- "})
    used = {path for case in cases for path in (*case.images, case.labels) if isinstance(path, Path)}
    others = (path for path in files_below(folder) if path.name.lower().endswith(_IMAGES) and path not in used)
    return any(folded(path.name).startswith(starts) for path in others)


def _rows_of_a_run(file: Path) -> dict[str, str]:
    """Each case's split, or nothing for another table of that name. Spreadsheets' apostrophes are taken off."""
    header, *lines = [cells for _, cells in read_table(file)] or [[]]
    rows = (cells for cells in lines if header == _OF_A_RUN and len(cells) > 1)
    return {cells[0].removeprefix("'"): split for cells in rows if (split := split_of(cells[1]))}


def _names_in(file: Path, index: CaseIndex) -> list[str]:
    """One a line. A first line that names no case is a header."""
    if file.suffix.lower() == ".csv":
        lines = [cells for _, cells in read_table(file)]
        column = index.column_of(lines) if lines else 0
        names = [cells[column] for cells in lines if len(cells) > column]
        return names[bool(names) and not index.find(names[0], file) :]
    return [name for line in read_text(file).splitlines() if (name := line.strip()) and not name.startswith("#")]


def _assigned(cases: list[Case], named: Mapping[str, set[str]]) -> list[Case]:
    """The cases with their listed splits. Without a list for training, that takes all that are not held out."""
    split_by_name = {name: split for split in ("train", "val", "test") for name in named.get(split, ())}
    if twice := sorted(name for split, names in named.items() for name in names if split_by_name[name] != split):
        tell(f"{len(twice):,} cases are listed for two splits ({examples(twice)}), and are held out.")
    unlisted = {case.name: case for case in cases if not case.is_held_out and case.name not in split_by_name}
    if "train" in named:
        say_left_out((case.images[0] for case in unlisted.values()), "no list of a split names them.")
        cases = [case for case in cases if case.name not in unlisted]
    return [case if case.is_held_out else case._replace(split=split_by_name.get(case.name)) for case in cases]


def _is_fold(fold: object) -> bool:
    return isinstance(fold, dict) and all(isinstance(fold.get(key), list) and fold[key] for key in ("train", "val"))
