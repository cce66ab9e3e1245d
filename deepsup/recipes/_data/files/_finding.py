"""Find a project's files of labels, and the images that they name."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from pathlib import Path

from deepsup.recipes._data.files._folders import IMAGE_SUFFIXES, examples, files_below, folded, parts_of, tell


def match_files(root: Path, *patterns: str) -> list[Path]:
    """The visible files that the first fruitful pattern matches under ``root``, in any case."""
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}. Set data.root to the folder of the images and labels.")
    for pattern in patterns:
        any_case = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern.lower())
        if files := sorted(path for path in root.glob(any_case) if path.name[0] != "." and path.is_file()):
            return files
    return []


def choose_file(root: Path, name: str | None, *patterns: str) -> Path:
    """The file of labels that the user named, or else the only one that ``match_files`` finds."""
    files = match_files(root, *patterns)
    if name is not None:
        if not (file := root / Path(name).expanduser()).is_file():
            raise FileNotFoundError(f"There is no file of labels {file}. Give its path from {root}.")
        return file
    if not files:
        raise FileNotFoundError(f"{root} has no {' or '.join(patterns)}. Set data.labels to the file of labels.")
    if len(files) > 1:
        found = ", ".join(file.relative_to(root).as_posix() for file in files)
        raise ValueError(f"{root} has several files of labels: {found}. Set data.labels to the one to train on.")
    return files[0]


class ImageFinder:
    """Finds the images that ``file`` names, whatever system wrote the names.

    All come from the first of ``folders`` that holds any of ``names``, so a namesake elsewhere never
    stands in for a missing image. Absolute names are placed in this way for each of their folders.

    Args:
        by_name: Where no folder holds any, an image is the only file of its name below them.
    """

    def __init__(self, file: Path, folders: Iterable[Path], names: Iterable[str], *, by_name: bool = False) -> None:
        self._file, self._goes_by_name = file, by_name
        self._folders = [folder for folder in dict.fromkeys(folders) if folder.is_dir()]
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._inner: dict[tuple[object, ...], Path | None] = {}
        groups: dict[tuple[str, ...] | None, list[str]] = {}
        for name in names:
            groups.setdefault(_origin(name), []).append(name)
        self._places = {origin: self._place(group) for origin, group in groups.items()}
        self._names = {name for group in groups.values() for name in group}

    def find(self, name: str) -> Path:
        searched = self._folders
        if place := self._places[_origin(name)]:
            folder, skipped = place
            if (path := self._follow(folder, parts_of(name)[skipped:])) is not None:
                return path
            searched = [folder]
        elif self._goes_by_name and (namesakes := self._by_name.get(last := folded("".join(parts_of(name)[-1:])))):
            if len(namesakes) == self._claims[last] == 1:
                return next(iter(namesakes.values()))
            raise FileNotFoundError(
                f"{self._file} names the image {name}, which is not there, and its name alone is not unique: see "
                f"{examples(namesakes.values())}. Give each image's path from {searched[0]}."
            )
        raise FileNotFoundError(
            f"{self._file} names the image {name}, which is not in {' or '.join(map(str, searched))}"
            f"{', where others of its images are' if place else ''}. Restore the image, or remove its labels."
        )

    @cached_property
    def _claims(self) -> Counter[str]:
        return Counter(folded(last) for name in self._names for last in parts_of(name)[-1:])

    @cached_property
    def _by_name(self) -> dict[str, dict[Path, Path]]:
        tell(f"The paths in {self._file} lead to no image, so images are looked for by their names alone.")
        found: dict[str, dict[Path, Path]] = {}
        for file in (file for folder in self._folders for file in files_below(folder)):
            for name in _names_of(file.name):
                found.setdefault(name, {}).setdefault(file.resolve(), file)
        return found

    def _place(self, names: list[str]) -> tuple[Path, int] | None:
        """The folder that holds the images, and how many of a name's first parts to skip there."""
        depth = len(_origin(names[0]) or ())
        places = [(Path(names[0]).parent, depth)] if Path(names[0]).is_absolute() else []
        # If an absolute path is from another machine, the data has moved, so only its end can match.
        places += [(folder, skipped) for skipped in range(depth + 1) for folder in self._folders]
        for folder, skipped in places:
            if any(self._follow(folder, parts_of(name)[skipped:]) for name in names):
                return folder, skipped
        return None

    def _follow(self, folder: Path, parts: Sequence[str]) -> Path | None:
        """The file, in any letter case, and for an image with or without its extension."""
        if not parts:
            return None
        if (inner := (folder, *parts[:-1])) not in self._inner:
            start: Path | None = folder
            self._inner[inner] = reduce(self._step, parts[:-1], start)
        path = self._step(self._inner[inner], parts[-1])
        return path if path is not None and path.is_file() else None

    def _step(self, folder: Path | None, part: str) -> Path | None:
        if folder is None:
            return None
        matches = [part] if part == ".." else self._listing(str(folder)).get(folded(part), [])
        if len(matches) > 1 and part not in matches:
            raise ValueError(f"{self._file} names {part}, which could be {examples(matches)} in {folder}. Say which.")
        return folder / (part if part in matches else matches[0]) if matches else None

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            self._listings[folder] = listing = dict[str, list[str]]()
            for entry in os.listdir(folder) if Path(folder).is_dir() else ():  # noqa: PTH208
                for name in _names_of(entry):
                    listing.setdefault(name, []).append(entry)
        return self._listings[folder]


def _names_of(entry: str) -> list[str]:
    name = folded(entry)
    return [name, name.rpartition(".")[0]] if name.endswith(IMAGE_SUFFIXES) else [name]


def _origin(name: str) -> tuple[str, ...] | None:
    """The folder of an absolute name; ``None`` for a relative one."""
    return tuple(parts_of(name)[:-1]) if name[:1] in "\\/" or name[1:2] == ":" else None
