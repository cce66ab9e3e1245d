"""Text, JSON and tables, in the encodings and dialects that editors and spreadsheets save."""

import csv
import io
import json
import re
from pathlib import Path

from bs4 import UnicodeDammit

Line = tuple[int, list[str]]  # its number, and its cells


def read_text(file: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows' Western encoding, with or without a byte-order mark."""
    return UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def read_json(file: Path) -> object:
    try:
        return json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise ValueError(f"{file} is not valid JSON ({error}). Fix it or export it again.") from None


def read_table(file: Path) -> list[Line]:
    """The lines that hold anything, without Excel's hint at the separator, and without a title above the table."""
    text = re.sub(r"^\s*sep=.", "", read_text(file))
    lines = [line for line in text.splitlines() if line.strip()][:20]
    delimiter = max("\t;|,", key=lambda each: sum(each in line for line in lines))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        table = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise ValueError(f"{file}, line {reader.line_num} can't be read ({error}). Check its quotes.") from None
    return table[next((i for i, (_, cells) in enumerate(table) if sum(map(bool, cells)) > 1), 0) :]
