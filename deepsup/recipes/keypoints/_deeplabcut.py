"""The CSV files of DeepLabCut and Lightning Pose."""

import csv
import io
import math
import re
from pathlib import Path

from deepsup.recipes._data._case import Case, Listing
from deepsup.recipes._data.files._finding import ImageFinder
from deepsup.recipes._data.files._folders import name_from, plain_name
from deepsup.recipes._data.files._images import image_size
from deepsup.recipes._data.files._text import Line, read_text
from deepsup.recipes.keypoints._subject import Point, Subject, checked_point, refuse_fractions

_HEADERS = ("scorer", "individuals", "bodyparts", "coords")
_UNLABELLED = ("", "nan", "na", "n/a", "#n/a", "none", "null", "-")


def read_deeplabcut(files: list[Path], root: Path) -> Listing:
    """The frames of all ``files``, each its own group. A body part that a file lacks is unlabelled in its frames."""
    names: dict[str, None] = {}
    cases: dict[str, Case] = {}
    for file in files:
        headers, rows = _read_table(file)
        columns = _columns(file, headers)
        names |= dict.fromkeys(columns)
        name_columns = next(i for i, cell in enumerate(headers["coords"]) if i > 0 and cell)
        images = ["/".join(cells[:name_columns]) for _, cells in rows]
        # A file that lies among its frames may still name them from the project's folder.
        finder = ImageFinder(file, [root, file.parent, file.parent.parent.parent], images)
        earlier = len(cases)
        _refuse_thousands(file, rows)
        for (line, cells), image in zip(rows, images, strict=True):
            place = f"{file}, line {line}"
            if any(cells[len(headers["coords"]) :]):
                raise ValueError(f"{place} has more cells than the header. Quote any cell that has a comma.")
            cells += [""] * (len(headers["coords"]) - len(cells))
            if not any(cells[:name_columns]):
                raise ValueError(f"{place} names no image. Add the image's path, or remove the line.")
            path = finder.find(image)
            if (name := name_from(root, path)) in cases:
                raise ValueError(f"{place} labels {path} a second time. Keep one of the two lines.")
            height, width = image_size(path)
            points = {
                part: _point([cells[i] for i in pair], width, height, f"{place}, {part}")
                for part, pair in columns.items()
            }
            cases[name] = Case(name, (path,), [Subject.whole(height, width, points)], group=name)
        refuse_fractions(file, (case.labels[0] for case in list(cases.values())[earlier:]))
    return Listing(list(cases.values()), list(names))


def _read_table(file: Path) -> tuple[dict[str, list[str]], list[Line]]:
    """The header rows by name, and the rows below them."""
    text = re.sub(r"\r\n?", "\n", read_text(file))
    coords = re.search(r"""^[ \t"',;]*coords[ "']*([,;\t|])""", text, re.IGNORECASE | re.MULTILINE)
    if not coords:
        raise ValueError(
            f"{file} has no row that starts with 'coords'. Expected DeepLabCut's CSV layout: the rows "
            "scorer, bodyparts and coords, then a row for each image."
        )
    reader = csv.reader(io.StringIO(text), delimiter=coords[1], skipinitialspace=True)
    headers: dict[str, list[str]] = {}
    rows: list[Line] = []
    margin = 0  # empty columns to the left of the table
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        first = next((cell for cell in cells if cell), "")
        if first.lower() in _HEADERS:
            margin = cells.index(first)
            if headers.setdefault(first.lower(), cells[margin:]) != cells[margin:] and first.lower() != "scorer":
                raise ValueError(f"{file}, line {reader.line_num} starts another table. Keep one a file.")
        elif first and "coords" in headers:
            rows.append((reader.line_num, cells[margin:]))
    return headers, rows


def _columns(file: Path, headers: dict[str, list[str]]) -> dict[str, tuple[int, int]]:
    """Each keypoint's x and y column. With several individuals, a name is ``individual/body part``."""
    if not {"bodyparts", "coords"} <= headers.keys():
        raise ValueError(f"{file} has no 'bodyparts' row above its 'coords' row. Add it.")
    several = len(set(headers.get("individuals", [])[1:]) - {""}) > 1
    levels = [dict(enumerate(headers[row])) for row in (["individuals"] * several + ["bodyparts"])]
    axes: dict[str, list[tuple[str, int]]] = {}
    parts = [""] * len(levels)
    for column, axis in enumerate(cell.lower() for cell in headers["coords"]):
        if axis in ("x", "y"):
            # Merged cells in a spreadsheet leave a name over its first column only.
            parts = [level.get(column) or part for level, part in zip(levels, parts, strict=True)]
            axes.setdefault(plain_name("/".join(parts)), []).append((axis, column))
    if not axes:
        raise ValueError(f"{file} has no x and y in its 'coords' row. Add both for each body part.")
    for name, found in axes.items():
        if sorted(axis for axis, _ in found) != ["x", "y"]:
            raise ValueError(
                f"{file} has the columns {[axis for axis, _ in found]} for {name!r}. "
                "Give each body part one x and one y."
            )
    return {name: (dict(found)["x"], dict(found)["y"]) for name, found in axes.items()}


def _refuse_thousands(file: Path, rows: list[Line]) -> None:
    """1,234 is a little over 1 only if another number in the file shows that its mark is decimal."""
    for mark in ".,":
        marked = [(line, cell) for line, row in rows for cell in row if re.fullmatch(rf"\d+[{mark}]\d+", cell)]
        if marked and all(re.fullmatch(r"[1-9].\d{3}", cell) for _, cell in marked):
            line, cell = marked[0]
            raise ValueError(
                f"{file}, line {line}: {cell} may have a decimal mark or a thousands separator. "
                f"Write {cell.replace(mark, '')} or {cell}0."
            )


def _point(cells: list[str], width: int, height: int, place: str) -> Point:
    try:
        x, y = (
            math.nan if cell.lower() in _UNLABELLED else float(cell.replace(",", ".").replace("−", "-"))
            for cell in cells
        )
    except ValueError:
        raise ValueError(f"{place}: {cells} are not two numbers. Write x and y, or leave both empty.") from None
    if math.isnan(x) != math.isnan(y):
        raise ValueError(f"{place}: {cells} is half a point. Write x and y, or leave both empty.")
    return checked_point(x, y, width, height, place)
