"""Find a project's files of labels and the images that they name, and split those."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from deepsup.recipes._files import composed, entries, examples, files_below, say_left_out, tell, warn
from deepsup.recipes._scenes import CLASSES
from deepsup.recipes._splits import say_what_was_found, split_fold, verify_pictures

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Labels(Generic[_Item]):
    """The names of the classes or keypoints, and an item for each image's path, in sorted order."""

    names: list[str]
    items: dict[Path, _Item]


def read_splits(
    read: Callable[[str | None], Labels[_Item]], train: str | None, val: str | None, test: str | None
) -> tuple[list[str], dict[str, dict[Path, _Item]]]:
    """The names, and each split's items by image. Validation defaults to every fifth image, and test to validation.

    An image that several files name goes to test before validation, and to validation before training.
    """
    first = read(train)
    named = set(first.items)

    def images_of(file: str | None) -> dict[Path, _Item]:
        if file is None:
            return {}
        labels = read(file)
        if labels.names != first.names:
            raise ValueError(
                f"{file} names {labels.names}, but the training labels name {first.names}. "
                "Give both the same names in the same order."
            )
        named.update(labels.items)
        return _resolved(labels)

    validated, tested = images_of(val), images_of(test)
    trained = _without(_resolved(first), {**validated, **tested}, "training")
    if val is None:
        trained, held_out = map(dict, split_fold(list(trained.items())))
    else:
        same = validated.keys() == tested.keys()
        held_out = _without(validated, {} if same else tested, "validation")
        tested = {path: tested[path] for path in validated} if same else tested
    beside = (entry for folder in {path.parent for path in named} if folder.is_dir() for entry in entries(folder))
    say_left_out((each for each in beside if each not in named and each.is_file()), "they have no labels.")
    return first.names, {"train": trained, "val": held_out, "test": tested or held_out}


def _resolved(labels: Labels[_Item]) -> dict[Path, _Item]:
    return {path.resolve(): item for path, item in labels.items.items()}


def _without(images: dict[Path, _Item], taken: dict[Path, _Item], split: str) -> dict[Path, _Item]:
    kept = {path: item for path, item in images.items() if path not in taken}
    if len(kept) < len(images):
        warn(f"Leaving out of {split} the images that another split holds: {len(images) - len(kept)}.")
    return kept


class LabelledData(LightningDataModule, ABC, Generic[_Item]):
    """The three splits of a folder with files of labels, or of the synthetic scenes where ``root`` is None."""

    def __init__(
        self, root: str | Path | None, labels: str | None, val_labels: str | None, test_labels: str | None, verify: bool
    ) -> None:
        super().__init__()
        if root is None and (labels or val_labels or test_labels):
            raise ValueError("A file of labels is set, but data.root is not. Set it to the project's folder.")
        self.root = None if root is None else Path(root).expanduser()
        self.synthetic = root is None
        self._files = labels, val_labels, test_labels
        self._must_verify = verify

    @property
    def tests_on_val(self) -> bool:
        """Whether the test split is the validation split."""
        return not self.synthetic and self._splits[1]["test"] == self._splits[1]["val"]

    def train_dataloader(self) -> DataLoader[Any]:
        items = self._items("train")
        self._items("val")  # fail now, and not at the first validation
        if self._must_verify:
            verify_pictures(list({path: None for images in self._splits[1].values() for path in images}))
            self._must_verify = False
        return self._loader("train", items)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader("val", self._items("val"))

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader("test", self._items("test"))

    def _training_cases(self) -> DataLoader[Any] | None:
        """Without augmentation."""
        return None if self.synthetic else self._loader("val", self._items("train"))

    @abstractmethod
    def _read(self, root: Path, name: str | None) -> Labels[_Item]:
        """The labels in the file ``name``, or in what ``root`` holds."""

    @abstractmethod
    def _loader(self, split: str, items: list[_Item] | None) -> DataLoader[Any]:
        """A loader of ``items``, or of scenes for ``None``."""

    @cached_property
    def _splits(self) -> tuple[Sequence[str], dict[str, dict[Path, _Item]]]:
        if (root := self.root) is None:
            return CLASSES, {}
        names, splits = read_splits(lambda name: self._read(root, name), *self._files)
        own = {split: list(images) for split, images in splits.items() if split != "test" or images != splits["val"]}
        say_what_was_found(root, own)
        return names, splits

    def _items(self, split: str) -> list[_Item] | None:
        splits = self._splits[1]
        if self.synthetic:
            return None
        if splits[split]:
            return list(splits[split].values())
        if split != "train" and self._files[1] is None:
            raise ValueError(
                f"Every fifth image is for validation, but there are only {len(splits['train'])} to split. "
                "Label at least five, or set data.val_labels."
            )
        raise ValueError(
            f"No image is left for the {split} split, as an image is in one split only. "
            "Give data.labels, data.val_labels and data.test_labels images of their own."
        )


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
        self._listings: dict[Path, dict[str, Path]] = {}
        groups: dict[tuple[str, ...] | None, list[str]] = {}
        for name in names:
            groups.setdefault(_origin(name), []).append(name)
        self._places = {origin: self._place(group) for origin, group in groups.items()}
        self._claims = Counter(
            _folded(name) for group in groups.values() for each in set(group) for name in _parts(each)[-1:]
        )

    def find(self, name: str) -> Path:
        searched = self._folders
        if place := self._places[_origin(name)]:
            folder, skipped = place
            if (path := self._follow(folder, _parts(name)[skipped:])).is_file():
                return path
            searched = [folder]
        elif self._goes_by_name and (namesakes := self._by_name.get(last := _folded("".join(_parts(name)[-1:])))):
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
    def _by_name(self) -> dict[str, dict[Path, Path]]:
        tell(f"The paths in {self._file} lead to no image, so images are looked for by their names alone.")
        found: dict[str, dict[Path, Path]] = {}
        for file in (file for folder in self._folders for file in files_below(folder)):
            found.setdefault(_folded(file.name), {}).setdefault(file.resolve(), file)
        return found

    def _place(self, names: list[str]) -> tuple[Path, int] | None:
        """The folder that holds the images, and how many of a name's first parts to skip there."""
        depth = len(_origin(names[0]) or ())
        places = [(Path(names[0]).parent, depth)] if Path(names[0]).is_absolute() else []
        # If an absolute path is from another machine, the data has moved, so only its end can match.
        places += [(folder, skipped) for skipped in range(depth + 1) for folder in self._folders]
        for folder, skipped in places:
            if any(self._follow(folder, _parts(name)[skipped:]).is_file() for name in names):
                return folder, skipped
        return None

    def _follow(self, path: Path, parts: Sequence[str]) -> Path:
        for part in parts:
            if (path / part).exists() or not path.is_dir():
                path /= part
                continue
            if path not in self._listings:
                self._listings[path] = {_folded(entry.name): entry for entry in path.iterdir()}
            path = self._listings[path].get(_folded(part), path / part)
        return path


def _parts(name: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", name.strip()) if part not in ("", ".")]


def _origin(name: str) -> tuple[str, ...] | None:
    """The folder of an absolute name; ``None`` for a relative one."""
    return tuple(_parts(name)[:-1]) if re.match(r"[\\/]|[A-Za-z]:", name) else None


def _folded(name: str) -> str:
    """Windows ignores case, and macOS writes an accent apart from its letter."""
    return composed(name).casefold()
