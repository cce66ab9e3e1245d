"""Which picture has which class: from a folder for each class, or from a CSV file."""

import csv
import io
import unicodedata
from pathlib import Path

from deepsup.recipes._files import IMAGE_SUFFIXES
from deepsup.recipes._labels import ImageFinder, choose_file, match_files, read_text

SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_COLUMNS = (("file", "filename", "file_name", "path", "image"), ("label", "class", "category"))


def split_folder(root: Path, split: str) -> str | None:
    """The name of the split's folder, if there is one with class folders in it."""
    return next((each.name for each in _folders(root) if each.name.lower() in SPLITS[split] and _folders(each)), None)


def read_classes(root: Path, name: str | None) -> dict[Path, str]:
    """From the folder or CSV file ``name``, or else from what ``root`` holds."""
    if name is not None:
        place = root / Path(name).expanduser()
        return _from_folders(place) if place.is_dir() else _from_table(choose_file(root, name), root)
    tables = match_files(root, "*.csv")
    classes = [each for each in _folders(root) if not any(each.name.lower() in names for names in SPLITS.values())]
    if tables and len(classes) > 1:
        raise ValueError(f"{root} has both folders and {tables[0].name}. Set data.labels to that file, or to '.'.")
    if not tables and len(classes) < 2:
        raise FileNotFoundError(f"{root} has no class folders and no CSV file. Check data.root, or set data.labels.")
    return _from_folders(root) if len(classes) > 1 else _from_table(choose_file(root, None, "*.csv"), root)


def _folders(folder: Path) -> list[Path]:
    found = sorted(folder.iterdir()) if folder.is_dir() else []
    return [each for each in found if each.is_dir() and _is_visible(each.name)]


def _is_visible(name: str) -> bool:
    return name[0] != "." and name != "__MACOSX"


def _from_folders(folder: Path) -> dict[Path, str]:
    classes = {
        file: unicodedata.normalize("NFC", each.name)
        for each in _folders(folder)
        for file in sorted(each.rglob("*"))
        if file.suffix.lower() in IMAGE_SUFFIXES and all(map(_is_visible, file.relative_to(each).parts))
    }
    if not classes:
        raise FileNotFoundError(f"{folder} has no folder of pictures. Give each class one, or list them in a CSV file.")
    return classes


def _from_table(file: Path, root: Path) -> dict[Path, str]:
    text = read_text(file).lstrip()
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    columns = [next((header.index(name) for name in names if name in header), None) for names in _COLUMNS]
    if len(header) == 2 and header[0].endswith(IMAGE_SUFFIXES):
        columns, rows = [0, 1], [(0, header), *rows]
    if columns[0] is None or columns[1] is None or len(rows) < 2:
        raise ValueError(f"{file} needs the columns 'file' and 'label', and a row for each picture, but has {header}.")
    pairs = []
    for line, cells in rows[1:]:
        cells += [""] * (len(header) - len(cells))
        if any(cells[len(header) :]) or not (cells[columns[0]] and cells[columns[1]]):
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
