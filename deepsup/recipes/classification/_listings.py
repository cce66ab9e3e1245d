"""Which picture has which class: from a folder for each class, or from a CSV file."""

import csv
import io
import logging
import re
import unicodedata
from pathlib import Path

from deepsup.recipes._files import IMAGE_SUFFIXES
from deepsup.recipes._labels import ImageFinder, choose_file, match_files, read_text

SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_log = logging.getLogger(__name__)
_COLUMNS = (("file", "filename", "file_name", "path", "image"), ("label", "class", "category"))


def split_folder(root: Path, split: str) -> str | None:
    """The name of the split's folder, if there is one with class folders in it."""
    name = next((each.name for each in _folders(root) if each.name.lower() in SPLITS[split] and _folders(each)), None)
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
    inner = [[each.name for each in _folders(folder)] for folder in classes]
    if len(inner[0]) > 1 and inner.count(inner[0]) > 1:
        raise ValueError(
            f"The folders in {root} look like splits, as they hold the same folders. Name them in data.labels and "
            "data.test_labels; if they are classes, set data.labels to '.'."
        )
    return _from_folders(classes)


def _classes_in(folder: Path) -> list[Path]:
    """Beside two or more classes, a folder that is named like a split is none."""
    classes = [each for each in _folders(folder) if not _is_split(each)]
    if len(classes) < 2:
        return _folders(folder)
    for other in (each for each in _folders(folder) if _is_split(each) and not _folders(each)):
        _log.warning(f"Leaving out {other}, which is named like a split. If it is a class, rename it.")
    return classes


def _is_split(folder: Path) -> bool:
    return any(folder.name.lower() in names for names in SPLITS.values())


def _folders(folder: Path) -> list[Path]:
    found = sorted(folder.iterdir()) if folder.is_dir() else []
    return [each for each in found if each.is_dir() and _is_visible(each.name)]


def _is_visible(name: str) -> bool:
    return name[0] != "." and name != "__MACOSX"


def _from_folders(folders: list[Path]) -> dict[Path, str]:
    classes: dict[Path, str] = {}
    for folder in folders:
        visible = [file for file in sorted(folder.rglob("*")) if all(map(_is_visible, file.relative_to(folder).parts))]
        if not (pictures := [file for file in visible if file.suffix.lower() in IMAGE_SUFFIXES]):
            _log.warning(f"Leaving out {folder}, which has no file that ends in {', '.join(IMAGE_SUFFIXES)}.")
        classes |= dict.fromkeys(pictures, unicodedata.normalize("NFC", folder.name))
    if not classes:
        raise FileNotFoundError("There is no folder of pictures. Give each class one, or list them in a CSV file.")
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
        _log.warning(f"The column 'split' of {file} is not read. Give each split a file, as in data.test_labels.")
    pairs = []
    for line, cells in rows[1:]:
        cells += [""] * (len(header) - len(cells))
        if any(cells[len(header) :]) or not all(re.fullmatch(r"[^\r\n]+", cells[i or 0]) for i in columns):
            raise ValueError(
                f"{file}, line {line} needs one file and one label. Quote a cell that has a {delimiter!r}."
            )
        pairs.append((line, cells[columns[0]], unicodedata.normalize("NFC", cells[columns[1]])))
    folders = [root, file.parent, root / "images", root / file.stem]
    finder = ImageFinder(file, folders, [name for _, name, _ in pairs])
    classes: dict[Path, str] = {}
    for line, name, label in pairs:
        if classes.setdefault(path := finder.find(name), label) != label:
            raise ValueError(f"{file}, line {line} gives {path} a second label. Keep one of the two lines.")
    return dict(sorted(classes.items()))
