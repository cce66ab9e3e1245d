"""Which cases a name in a list or a table means."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from deepsup.recipes._data._case import Case
from deepsup.recipes._data.files._folders import examples, folded, parts_of, split_of

_EXTENSION = re.compile(r"\.(nii\.gz|nii|png|jpe?g|tiff?|bmp|webp|gif|mat)$")
_SAMPLED = 100  # rows, to see which column names the cases


class CaseIndex:
    """A case goes by the end of its image's or its labels' path, in any letter case and with or without extension.

    A folder's name, such as a patient's, means all cases in it.
    """

    def __init__(self, cases: Sequence[Case]) -> None:
        self._count = len(cases)
        self._by_ending: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
        self._by_folder: dict[str, list[str]] = defaultdict(list)
        for case in cases:
            own = _parts(case.name)
            others = [case.alias, str(case.labels)] if isinstance(case.labels, Path) else []
            for parts in (own, *(_parts(other)[-len(own) :] for other in others)):
                for start in range(len(parts)):
                    self._by_ending[parts[start:]][case.name] = None
            for folder in set(own[:-1]):
                self._by_folder[folder].append(case.name)

    def __len__(self) -> int:
        return self._count

    def find(self, name: str, file: Path) -> list[str]:
        """The cases that ``name`` means, by its longest end that fits, as its start may be another machine's."""
        found = self._candidates(parts := _parts(name))
        if len(found) > 1:
            raise ValueError(f"{file} names {name}, which could be {examples(found)}. Give each with its folder.")
        return found or (self._by_folder.get(parts[-1], []) if parts else [])

    def find_in_line(self, line: str, file: Path) -> list[str]:
        """A line may go on with the labels' path, or with a class."""
        return self.find(line, file) or self.find(re.split(r"[\s,;]", line)[0], file)

    def column_of(self, rows: Sequence[Sequence[str]]) -> int:
        """The column that names most cases. Among equals, the one with longer cells: a row's number may fit too."""

        def merit(column: int) -> tuple[int, int]:
            cells = [row[column] for row in rows[:_SAMPLED] if len(row) > column and row[column]]
            named = {name for cell in cells for name in self._candidates(_parts(cell))}
            named.update(folder for cell in cells if (folder := folded(cell)) in self._by_folder)
            return len(named), sum(map(len, cells))

        return max(range(len(rows[0])), key=merit)

    def _candidates(self, parts: tuple[str, ...]) -> list[str]:
        for start in range(len(parts)):
            if found := self._by_ending.get(parts[start:]):
                return list(found)
            # test/0.png is not train/0.png, nor is dog/0.png cat/0.png.
            if split_of(parts[start]) or (start == len(parts) - 2 and parts[start] in self._by_folder):
                break
        return []


def _parts(name: str) -> tuple[str, ...]:
    return tuple(parts_of(_EXTENSION.sub("", folded(name.strip("\"' ")))))
