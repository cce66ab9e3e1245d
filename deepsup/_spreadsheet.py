"""CSV files in which text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import fsspec

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TAKEN_FOR_ANOTHER_THING = re.compile(
    rf"\s*[=+\-@#'].*|[\d\s.,:/%e+$€£(-]*\d[\d\s.,:/%$€£)-]*([ap]m)?|true|false|(?=.*\d)[\d -]*{_MONTH}[\d -]*",
    re.I | re.S,
)


def write_csv(path: Path | str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would take for a formula, a number or a date gets an apostrophe before it."""

    def cell(value: object) -> object:
        if isinstance(value, str):
            return f"'{value}" if _TAKEN_FOR_ANOTHER_THING.fullmatch(value) else value
        return value if value == value else None  # NaN is an empty cell

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in (header, *rows))
    # Excel needs the byte-order mark for all but ASCII; Python's csv module would take it for part of the header.
    encoding = "ascii" if text.getvalue().isascii() else "utf-8-sig"
    system = fsspec.filesystem(str(path).rpartition("://")[0] or "file", auto_mkdir=True)  # a log_dir may be a URL
    system.pipe_file(str(path), text.getvalue().encode(encoding, "backslashreplace"))
