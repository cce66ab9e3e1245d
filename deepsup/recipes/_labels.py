"""Find a project's files of labels, and the images that they name."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from deepsup.recipes._files import split_fifths

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Labels(Generic[_Item]):
    """The names of the classes or keypoints, and an item for each image, sorted by the image's path."""

    names: list[str]
    items: list[_Item]


def read_splits(
    read: Callable[[str | None], Labels[_Item]], train: str | None, val: str | None, test: str | None
) -> tuple[list[str], dict[str, list[_Item]]]:
    """The names, and each split's items. Validation defaults to every fifth image, and test to validation."""
    first = read(train)
    splits = dict(zip(("train", "val"), split_fifths(first.items), strict=True))
    for split, file in (("val", val), ("test", test)):
        if file is not None:
            labels = read(file)
            if labels.names != first.names:
                raise ValueError(
                    f"{file} names {labels.names}, but the training labels name {first.names}. "
                    "Give both the same names in the same order."
                )
            splits[split] = labels.items
    if val is not None:
        splits["train"] = first.items
    elif not splits["val"]:
        raise ValueError(
            f"Every fifth image is for validation, but the labels name only {len(first.items)}. "
            "Label at least five, or set val_labels."
        )
    return first.names, {"test": splits["val"], **splits}


def match_files(root: Path, *patterns: str) -> list[Path]:
    """The visible files that the first fruitful pattern matches under ``root``, in any case."""
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}. Set root to the folder of the images and labels.")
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
        raise FileNotFoundError(f"{root} has no {' or '.join(patterns)}. Set labels to the file of labels.")
    if len(files) > 1:
        found = ", ".join(file.relative_to(root).as_posix() for file in files)
        raise ValueError(f"{root} has several files of labels: {found}. Set labels to the one to train on.")
    return files[0]


def read_text(file: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows' Western encoding, with or without a byte-order mark."""
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


class ImageFinder:
    """Finds the images that ``file`` names, whatever system wrote the names."""

    def __init__(self, file: Path, folders: Iterable[Path]) -> None:
        self._file = file
        self._folders = [folder for folder in dict.fromkeys(folders) if folder.is_dir()]
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, name: str) -> Path:
        parts = [part for part in re.split(r"[\\/]", name.strip()) if part not in ("", ".")]
        if Path(name).is_absolute() and Path(name).is_file():
            return Path(name)
        # An absolute path is from another machine: the data has moved, so only its end can match.
        starts = range(len(parts)) if re.match(r"[\\/]|[A-Za-z]:", name) else [0]
        for start in starts:
            for folder in self._folders:
                if (path := self._follow(folder, parts[start:])).is_file():
                    return path
        raise FileNotFoundError(
            f"{self._file} names the image {name}, which is not in "
            f"{' or '.join(map(str, self._folders))}. Restore the image, or remove its labels."
        )

    def _follow(self, path: Path, parts: Sequence[str]) -> Path:
        for part in parts:
            if (path / part).exists() or not path.is_dir():
                path /= part
                continue
            if path not in self._listings:
                self._listings[path] = {_folded(entry.name): entry for entry in path.iterdir()}
            path = self._listings[path].get(_folded(part), path / part)
        return path


def _folded(name: str) -> str:
    """Windows ignores case, and macOS writes an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).casefold()
