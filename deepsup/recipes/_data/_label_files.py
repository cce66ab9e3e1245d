"""The data modules whose labels lie in a few files, each of which names many images."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from deepsup.recipes._data._base import CaseData
from deepsup.recipes._data._case import HELD_OUT, Listing
from deepsup.recipes._data._split import Folding
from deepsup.recipes._data._split_names import split_in
from deepsup.recipes._data.files._finding import match_files
from deepsup.recipes._data.files._folders import name_from, names_in, say_left_out
from deepsup.recipes._scenes import CLASSES


class LabelFileData(CaseData):
    """``labels``, ``val_labels`` and ``test_labels`` name a split's labels, from ``root``."""

    def __init__(
        self,
        root: str | Path | None,
        labels: Sequence[str | Path | None],
        folding: Folding,
        *,
        verify: bool,
        batch_size: int,
        num_workers: int,
    ) -> None:
        sources = {"root": root, **dict(zip(("labels", "val_labels", "test_labels"), labels, strict=True))}
        super().__init__(sources, folding, verify=verify, batch_size=batch_size, num_workers=num_workers)

    @abstractmethod
    def _read(self, root: Path, name: str | None) -> Listing:
        """The labels in the file ``name``, or in what ``root`` holds."""

    @abstractmethod
    def _own_labels(self, root: Path, split: str) -> str | None:
        """What holds the labels of one of the data set's own splits, from ``root``."""

    def _find_names(self) -> list[str]:
        """The names of classes or keypoints: training's in their order, and then any others."""
        return list(dict.fromkeys(name for listing in self._listings.values() for name in listing.names))

    @property
    def _names(self) -> list[str]:
        return list(CLASSES if self.synthetic else self._remembered("names", self._find_names))

    def _described(self) -> dict[str, object]:
        return super()._described() | {"names": self._names}

    def _list(self, key: str) -> Listing:
        root = self._folder("root")
        if key != "root":
            return self._read(root, self._sources[key])
        cases, names = self._read(root, self._sources["labels"] or self._own_labels(root, "train"))
        is_folded = self._folding.is_stated and self._sources["labels"] is not None
        for split in (each for each in HELD_OUT[is_folded:] if self._sources[f"{each}_labels"] is None):
            if (name := self._own_labels(root, split)) not in (None, self._sources["labels"]):
                own = self._read(root, name)
                cases, names = cases + [case._replace(split=split) for case in own.cases], [*names, *own.names]
        return Listing(cases, names)

    def _say_what_is_unused(self) -> None:
        named: dict[str, set[str]] = {}
        for case in self._listed.values():
            folder, _, name = str(case.images[0]).rpartition(os.sep)
            named.setdefault(folder or ".", set()).add(name)
        others = (Path(folder, name) for folder, own in named.items() for name in names_in(folder) if name not in own)
        say_left_out(filter(Path.is_file, others), "they have no labels.")


def coco_file_of(root: Path, split: str, labels: str | None) -> str | None:
    """The only JSON file in the split's folder, as Roboflow exports it, if training's lies in such a folder too."""
    files: dict[str | None, list[str]] = {}
    for file in match_files(root, "*/*.json"):
        files.setdefault(split_in(file.parent.name), []).append(name_from(root, file))
    train = files.get("train", [])
    is_its = (
        not match_files(root, "*.json", "annotations/*.json")
        if labels is None
        else (name_from(root, root / labels) in train)
    )
    return files[split][0] if is_its and len(train) == len(files.get(split, [])) == 1 else None
