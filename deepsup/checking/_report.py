"""What ``check`` found."""

import textwrap
from dataclasses import astuple, dataclass, field, fields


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
    """``str(report)`` is a table of the heads, then each problem with its place and its fix.

    Attributes:
        problems: Empty when all is well. Each has the strings ``place``, ``what`` and ``fix``.
    """

    problems: list[Problem] = field(default_factory=list)
    _rows: list[Row] = field(default_factory=list, init=False, repr=False)
    _notes: list[str] = field(default_factory=list, init=False, repr=False)

    def __str__(self) -> str:
        cells = [[column.name.replace("_", " ") for column in fields(Row)], *map(astuple, self._rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells] if self._rows else []
        problems = [f"{i}. {textwrap.indent(str(p), '   ').lstrip()}" for i, p in enumerate(self.problems, 1)]
        verdict = f"{plural(len(problems), 'problem')}:" if problems else "No problems found."
        return "\n\n".join(filter(None, ["\n".join(table), "\n".join(self._notes), verdict, *problems]))

    def _add(self, place: str, what: str, fix: str) -> None:
        if (problem := Problem(place, what, fix)) not in self.problems:
            self.problems.append(problem)

    def _add_error(self, place: str, error: Exception) -> None:
        """One of our own errors, whose last sentence is the fix."""
        what, _, fix = str(error).removeprefix(f"{place}: ").rpartition(". ")
        self._add(place, f"{what or fix.rstrip('.')}.", fix if what else "See the message.")

    def _skip(self, place: str, reason: object) -> None:
        if (note := f"{place} was not compared with finite differences: {reason}.") not in self._notes:
            self._notes.append(note)


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
