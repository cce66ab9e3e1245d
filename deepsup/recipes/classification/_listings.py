"""Which picture has which class: from a folder for each class, or from a CSV file."""

import csv
import io
import re
from pathlib import Path

from deepsup.recipes._files import (
    IMAGE_SUFFIXES,
    composed,
    entries,
    files_below,
    folders_in,
    read_text,
    say_left_out,
    split_of,
    warn,
)
from deepsup.recipes._labels import ImageFinder, choose_file, match_files

_COLUMNS = (("file", "filename", "file_name", "path", "image"), ("label", "class", "category"))


def split_folder(root: Path, split: str) -> str | None:
    """The name of the split's folder, if there is one with class folders in it."""
    name = next((each.name for each in folders_in(root) if split_of(each.name) == split and folders_in(each)), None)
    if name is not None and (root / f"{name}.csv").is_file():
        key = "labels" if split == "train" else f"{split}_labels"
        raise ValueError(f"{root} has both folders in {name} and {name}.csv. Set data.{key} to one of the two.")
    return name


def read_classes(root: Path, name: str | None) -> dict[Path, str]:
    """From the folder or CSV file ``name``, or else from what ``root`` holds."""
    if name is not None:
        place = root / Path(name).expanduser()
        return _from_folders(_classes_in(place)) if place.is_dir() else _from_table(choose_file(root, name), root)
    tables, classes = match_files(root, "*.csv"), _classes_in(root)
    if len(classes) < 2 or all(map(_is_split, classes)):
        if not tables:
            raise FileNotFoundError(
                f"{root} has no class folders and no CSV file. Check data.root, or set data.labels."
            )
        return _from_table(choose_file(root, None, "*.csv"), root)
    if tables:
        raise ValueError(f"{root} has both folders and {tables[0].name}. Set data.labels to that file, or to '.'.")
    inner = [[each.name for each in folders_in(folder)] for folder in classes]
    if len(inner[0]) > 1 and inner.count(inner[0]) > 1:
        raise ValueError(
            f"The folders in {root} look like splits, as they hold the same folders. Name them in data.labels and "
            "data.test_labels; if they are classes, set data.labels to '.'."
        )
    return _from_folders(classes)


def _classes_in(folder: Path) -> list[Path]:
    """Beside two or more classes, a folder that is named like a split is none."""
    classes = [each for each in folders_in(folder) if not _is_split(each)]
    if len(classes) < 2:
        return folders_in(folder)
    for other in (each for each in folders_in(folder) if _is_split(each) and not folders_in(each)):
        warn(f"Leaving out {other}, which is named like a split. If it is a class, rename it.")
    return classes


def _is_split(folder: Path) -> bool:
    return split_of(folder.name) is not None


def _from_folders(folders: list[Path]) -> dict[Path, str]:
    classes: dict[Path, str] = {}
    others = [entry for folder in folders[:1] for entry in entries(folder.parent) if entry.is_file()]
    for folder in folders:
        files = sorted(files_below(folder))
        if not (pictures := [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]):
            warn(f"Leaving out {folder}, which has no file that ends in {', '.join(IMAGE_SUFFIXES)}.")
        classes |= dict.fromkeys(pictures, composed(folder.name))
        homes = {picture.parent for picture in pictures}  # what lies beside a picture is named later
        others += [file for file in files if file.parent not in homes]
    if not classes:
        raise FileNotFoundError("There is no folder of pictures. Give each class one, or list them in a CSV file.")
    say_left_out(others, "they are no pictures in a class's folder.")
    return classes


def _from_table(file: Path, root: Path) -> dict[Path, str]:
    text = re.sub(r"^sep=.", "", read_text(file).lstrip())  # Excel's hint
    delimiter = next((each for each in "\t;" if each in text.lstrip().splitlines()[0]), ",") if text.strip() else ","
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    columns = [next((header.index(name) for name in names if name in header), None) for names in _COLUMNS]
    if len(header) == 2 and header[0].endswith(IMAGE_SUFFIXES):
        columns, rows = [0, 1], [(0, header), *rows]
    if columns[0] is None or columns[1] is None or len(rows) < 2:
        raise ValueError(f"{file} needs the columns 'file' and 'label', and a row for each picture, but has {header}.")
    if "split" in header:
        warn(f"The column 'split' of {file} is not read. Give each split a file, as in data.test_labels.")
    pairs = []
    for line, cells in rows[1:]:
        cells += [""] * (len(header) - len(cells))
        if any(cells[len(header) :]) or not all(re.fullmatch(r"[^\r\n]+", cells[i or 0]) for i in columns):
            raise ValueError(
                f"{file}, line {line} needs one file and one label. Quote a cell that has a {delimiter!r}."
            )
        pairs.append((line, cells[columns[0]], composed(cells[columns[1]])))
    folders = [root, file.parent, root / "images", root / file.stem]
    finder = ImageFinder(file, folders, [name for _, name, _ in pairs], by_name=True)
    classes: dict[Path, str] = {}
    for line, name, label in pairs:
        if classes.setdefault(path := finder.find(name), label) != label:
            raise ValueError(f"{file}, line {line} gives {path} a second label. Keep one of the two lines.")
    return dict(sorted(classes.items()))
