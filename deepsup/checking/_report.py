"""What ``check`` found."""

import html
import textwrap
from dataclasses import astuple, dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Problem:
    """One fault: its ``place`` (a head, module or Function), ``what`` is wrong, and the ``fix``."""

    place: str
    what: str
    fix: str

    def __str__(self) -> str:
        return f"{self.place}: {self.what}\nFix: {self.fix}"


@dataclass
class Row:
    head: str
    shape: str
    target: str = ""
    rescale: str = ""
    foreground_kept: str = ""
    loss: str = ""
    weight: str = ""
    grad_norm: str = ""


@dataclass
class Report:
    """``str(report)`` is a table of the heads, then notes, then each problem with its place and its fix.

    Attributes:
        problems: Empty when all is well. Each has the strings ``place``, ``what`` and ``fix``.
    """

    problems: list[Problem] = field(default_factory=list)
    _table_and_notes: str = field(default="", repr=False, kw_only=True)

    def __str__(self) -> str:
        problems = [f"{i}. {textwrap.indent(str(p), '   ').lstrip()}" for i, p in enumerate(self.problems, 1)]
        verdict = f"{plural(len(problems), 'problem')}:" if problems else "No problems found."
        return "\n\n".join(filter(None, [self._table_and_notes, verdict, *problems]))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What IPython and Jupyter show."""
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


class Findings:
    """A report in the making. Each problem and note stands once."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.rows: list[Row] = []
        self._notes: dict[str, None] = {}

    def report(self) -> Report:
        cells = [[column.name.replace("_", " ") for column in fields(Row)], *map(astuple, self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells] if self.rows else []
        return Report(self.problems, _table_and_notes="\n\n".join("\n".join(x) for x in (table, self._notes) if x))

    def note(self, text: str) -> None:
        """Something that may well be meant."""
        self._notes[f"Note: {text}"] = None

    def add(self, place: str, what: str, fix: str) -> None:
        if (problem := Problem(place, what, fix)) not in self.problems:
            self.problems.append(problem)

    def add_error(self, place: str, error: Exception) -> None:
        """One of our own errors, whose last sentence is the fix."""
        what, _, fix = str(error).removeprefix(f"{place}: ").rpartition(". ")
        self.add(place, f"{what or fix.rstrip('.')}.", fix if what else "See the message.")

    def skip(self, place: str, reason: object) -> None:
        self.note(f"{place} was not compared with finite differences: {reason}.")


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
