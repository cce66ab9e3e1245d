"""CSV files in which text stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TAKEN_FOR_ANOTHER_THING = re.compile(
    rf"\s*[=+\-@'].*|[\d\s.,:/%e+-]*\d[\d\s.,:/%-]*|true|false|[\d -]*{_MONTH}[\d -]+", re.I | re.S
)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would take for a formula, a number or a date gets an apostrophe before it."""

    def cell(value: object) -> object:
        if isinstance(value, str):
            return f"'{value}" if _TAKEN_FOR_ANOTHER_THING.fullmatch(value) else value
        return value if value == value else None  # NaN is an empty cell

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:  # Excel needs the mark
        csv.writer(file).writerows(map(cell, row) for row in (header, *rows))
