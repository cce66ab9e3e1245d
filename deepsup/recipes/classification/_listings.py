"""Which image has which class: from a folder for each class, or from a table."""

import re
from collections.abc import Iterable
from pathlib import Path

from deepsup.recipes._data._case import Case
from deepsup.recipes._data._split_names import split_in
from deepsup.recipes._data.files._finding import ImageFinder, choose_file, match_files
from deepsup.recipes._data.files._folders import (
    IMAGE_SUFFIXES,
    composed,
    entries,
    examples,
    files_below,
    folders_in,
    name_from,
    plain_name,
    say_left_out,
    split_of,
    warn,
)
from deepsup.recipes._data.files._text import read_table

_FILE_COLUMNS = ("file", "filename", "file_name", "path", "image", "image_id", "image_name", "image_path", "id")
_CLASS_COLUMNS = ("label", "class", "category")


def own_labels(root: Path, split: str) -> str | None:
    """The split's folder of class folders, or its table: ``val.csv``, or Tiny-ImageNet's ``val_annotations.txt``."""
    folder = next((each for each in folders_in(root) if split_of(each.name) == split and folders_in(each)), None)
    tables = [file for file in match_files(root, "*.csv") if split_of(file.stem) == split and _has_classes(file)]
    if folder is None:
        return tables[0].name if tables else None
    if tables:
        key = "labels" if split == "train" else f"{split}_labels"
        raise ValueError(f"{root} has both folders in {folder.name} and {tables[0].name}. Set data.{key} to one.")
    only, *others = folders_in(folder)
    if split == "train" or others or any((each / only.name).is_dir() for each in (root, *_for_training(root))):
        return folder.name
    if tables := match_files(folder, "*annotations.txt", "*.csv"):
        return name_from(root, tables[0])
    if only.name.lower().endswith(("images", "unknown", "unlabeled", "unlabelled", folder.name.lower())):
        say_left_out(files_below(only), f"the {split} split has no labels.")
        return None
    return folder.name


def read_classes(root: Path, name: str | None) -> list[Case]:
    """The cases in the folder or table ``name``, or else in what ``root`` holds."""
    if name is not None:
        place = root / Path(name).expanduser()
        return _from_folders(_classes_in(place), root) if place.is_dir() else _from_table(choose_file(root, name), root)
    tables, classes = match_files(root, "*.csv"), _classes_in(root)
    if len(classes) < 2 or all(map(_is_split, classes)):
        if not tables:
            raise FileNotFoundError(
                f"{root} has no class folders and no CSV file. Check data.root, or set data.labels."
            )
        labelled = [file.name for file in tables if _has_classes(file)]
        return _from_table(choose_file(root, labelled[0] if len(labelled) == 1 else None, "*.csv"), root)
    if tables := [file for file in tables if _has_classes(file)]:
        raise ValueError(f"{root} has both folders and {tables[0].name}. Set data.labels to that file, or to '.'.")
    inner = [[each.name for each in folders_in(folder)] for folder in classes]
    named = {split_in(folder.name) for folder, inside in zip(classes, inner, strict=True) if inside} - {None}
    if (len(inner[0]) > 1 and inner.count(inner[0]) > 1) or len(named) > 1:
        raise ValueError(
            f"The folders in {root} look like splits, and not like classes. Name them in data.labels and "
            "data.test_labels; if they are classes, set data.labels to '.'."
        )
    return _from_folders(classes, root)


def refuse_near_names(names: Iterable[str]) -> None:
    """Refuse ``Cat`` beside ``cat``, or ``1`` beside ``1.0``, which may be one class that was typed twice."""
    spellings: dict[str, list[str]] = {}
    for name in sorted(names):
        spellings.setdefault(re.sub(r"(?<=\d)[.,]0+$", "", name.casefold()), []).append(name)
    if alike := next((each for each in spellings.values() if len(each) > 1), None):
        raise ValueError(
            f"The labels have the classes {examples(map(repr, alike))}. If they are one, spell them alike; if not, "
            "give them names that differ by more than that."
        )


def _for_training(root: Path) -> list[Path]:
    return [each for each in folders_in(root) if split_of(each.name) == "train"]


def _classes_in(folder: Path) -> list[Path]:
    """The class folders. Beside two or more, a folder that is named like a split is none."""
    classes = [each for each in folders_in(folder) if not _is_split(each)]
    if len(classes) < 2:
        return folders_in(folder)
    for other in (each for each in folders_in(folder) if _is_split(each) and not folders_in(each)):
        warn(f"Leaving out {other}, which is named like a split. If it is a class, rename it.")
    return classes


def _is_split(folder: Path) -> bool:
    return split_of(folder.name) is not None


def _from_folders(folders: list[Path], root: Path) -> list[Case]:
    cases: list[Case] = []
    others = [entry for folder in folders[:1] for entry in entries(folder.parent) if entry.is_file()]
    for folder in folders:
        label, count = composed(folder.name), len(cases)
        for file in files_below(folder):
            if file.name.lower().endswith(IMAGE_SUFFIXES):
                cases.append(Case(name_from(root, file), (file,), label))
            else:
                others.append(file)
        if len(cases) == count:
            warn(f"Leaving out {folder}, which has no file that ends in {', '.join(IMAGE_SUFFIXES)}.")
    if not cases:
        raise FileNotFoundError("There is no folder of images. Give each class one, or list them in a CSV file.")
    say_left_out(others, "they are not images in a class's folder.")
    return cases


def _columns(header: list[str]) -> tuple[list[str], int | None, int | None]:
    """The columns' names, and the places of the file and the class. Without a header they are the first two."""
    if len(header) > 1 and header[0].lower().endswith(IMAGE_SUFFIXES):
        return [], 0, 1
    names = [cell.lower() for cell in header]
    keys = [re.sub(r"[ -]", "_", name) for name in names]
    file, label = (
        next((keys.index(key) for key in known if key in keys), None) for known in (_FILE_COLUMNS, _CLASS_COLUMNS)
    )
    return names, file, label


def _has_classes(table: Path) -> bool:
    return any(_columns(cells)[2] is not None for _, cells in read_table(table)[:1])


def _from_table(file: Path, root: Path) -> list[Case]:
    lines = read_table(file)
    first = lines[0][1] if lines else []
    header, of_file, of_class = _columns(first)
    if of_file is None or of_class is None or not (lines := lines[bool(header) :]):
        raise ValueError(f"{file} needs the columns 'file' and 'label', and a row for each image, but has {header}.")
    for line, cells in lines:
        wanted = [cells[index] for index in (of_file, of_class) if index < len(cells)]
        if any(cells[len(first) :]) or len(wanted) < 2 or any(not cell or "\n" in cell for cell in wanted):
            raise ValueError(f"{file}, line {line} needs one file and one label. Quote a cell that has the separator.")
    folders = [root, file.parent, root / "images", root / file.stem, file.parent / "images"]
    if split_of(file.stem):  # its images may have the names of another split's
        folders = [root / file.stem, root / f"{file.stem}_images", *folders]
    finder = ImageFinder(file, folders, [cells[of_file] for _, cells in lines], by_name=True)
    cases: dict[str, Case] = {}
    for line, cells in lines:
        path, label = finder.find(cells[of_file]), plain_name(cells[of_class])
        case = Case(name_from(root, path), (path,), label, row=dict(zip(header, cells, strict=False)))
        if cases.setdefault(case.name, case).labels != label:
            raise ValueError(f"{file}, line {line} gives {path} a second label. Keep one of the two lines.")
    return list(cases.values())
