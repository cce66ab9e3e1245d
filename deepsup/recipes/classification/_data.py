"""Images with one class each."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2 import functional as T

from deepsup.recipes._data._case import Case, Listing
from deepsup.recipes._data._label_files import LabelFileData
from deepsup.recipes._data._preview import CaseStatistics, Drawing
from deepsup.recipes._data._split import Folding
from deepsup.recipes._data.files._folders import examples
from deepsup.recipes._scenes import draw_scene
from deepsup.recipes.classification._listings import own_labels, read_classes, refuse_near_names

_SCENES = {"train": 2048, "val": 512, "test": 512}
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, which most pretrained networks expect


class ClassificationData(LabelFileData):
    """Batches of standardised ``(B, 3, size, size)`` images, and their class numbers.

    Args:
        root: The folder of the images; ``None`` for the shapes of the synthetic scenes.
        labels: A CSV file or a folder of class folders, from ``root``. The default is ``train/``, else ``root``'s own
            folders, else its only CSV file.
        val_labels: The default is ``val/``, or a split that the data set states, and without that a fold.
        test_labels: Likewise ``test/``, and without that there is no test.
        fold: Of ``folds``, for validation. By default the last of five: every fifth group.
        group: What keeps cases on one side: ``"folder"``, ``"case"``, a CSV column, or a regular expression.
        size: An image's shorter side is brought to this, and its centre cut out.
        mean: Of each channel, as is ``std``. ``None`` is ImageNet's.
        shift: Training moves an image by up to this share of its side.
        flip: Whether training mirrors half of the images.
        cache: Keep every image in memory, at 12 bytes a pixel.
        verify: Read every image before training, so that a broken one is named at once.

    >>> [tuple(part.shape) for part in next(iter(ClassificationData(batch_size=2).val_dataloader()))]
    [(2, 3, 32, 32), (2,)]
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        labels: str | None = None,
        val_labels: str | None = None,
        test_labels: str | None = None,
        fold: int | None = None,
        folds: int | None = None,
        group: str | None = None,
        size: int = 32,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        shift: float = 0.125,
        flip: bool = True,
        cache: bool = False,
        batch_size: int = 64,
        num_workers: int = 0,
        verify: bool = True,
    ) -> None:
        files, folding = (labels, val_labels, test_labels), Folding(fold, folds, group)
        super().__init__(root, files, folding, verify=verify, batch_size=batch_size, num_workers=num_workers)
        if not 0 <= shift < 1:
            raise ValueError(f"data.shift is a share of the side: from 0 to below 1, not {shift}.")
        self.size, self.mean, self.std = size, list(mean or MEAN), list(std or STD)
        self.shift, self.flip, self.cache = shift, flip, cache

    @property
    def class_names(self) -> list[str]:
        """The classes, sorted, and by value if all are numbers. A label is an index into this list."""
        return self._names

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def _read(self, root: Path, name: str | None) -> Listing:
        return Listing(read_classes(root, name))

    def _own_labels(self, root: Path, split: str) -> str | None:
        return own_labels(root, split)

    def _find_names(self) -> list[str]:
        names = {case.labels for case in self._listings["root"].cases if not case.is_held_out}
        if any(case.row is not None for case in self._listed.values()):
            refuse_near_names({case.labels for case in self._listed.values()})
        if len(names) < 2:
            raise ValueError(f"{self.root} has only the class {names.pop()!r}. Give it two or more.")
        return sorted(names, key=int if all(map(str.isdecimal, names)) else str)

    def _dataset(self, split: str, cases: list[Case] | None, *, trains: bool) -> Dataset[tuple[Tensor, int]]:
        numbers = {name: number for number, name in enumerate(self._names)}
        if unknown := sorted({case.labels for case in cases or ()} - numbers.keys()):
            raise ValueError(
                f"The {split} split has classes that training lacks: {examples(map(repr, unknown))}. Spell them "
                "alike, or remove them."
            )
        items = None if cases is None else [(case.images[0], numbers[case.labels]) for case in cases]
        return _Samples(self, split, items, self._read_image, trains=trains)

    def _statistics(self, case: Case) -> CaseStatistics:
        return CaseStatistics.of({case.labels: 1}, self._read_image(case.images[0]))

    def _drawing(self, sample: tuple[Tensor, int]) -> Drawing:
        return Drawing(sample[0], caption=self._names[sample[1]])


class _Samples(Dataset[tuple[Tensor, int]]):
    def __init__(
        self,
        data: ClassificationData,
        split: str,
        items: list[tuple[Path, int]] | None,
        read: Callable[[Path], Tensor],
        *,
        trains: bool,
    ) -> None:
        self.read, self.trains = read, trains
        self.split, self.items, self.shift, self.flip = split, items, round(data.shift * data.size), data.flip
        self.view = data.size, data.mean, data.std
        self.cached = [self._load(index) for index in range(len(self))] if data.cache else None

    def __len__(self) -> int:
        return _SCENES[self.split] if self.items is None else len(self.items)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.cached[index] if self.cached else self._load(index)
        if not self.trains:
            return image, label
        top, left = torch.randint(2 * self.shift + 1, (2,)).tolist()
        image = T.crop(T.pad(image, [self.shift], padding_mode="reflect"), top, left, *image.shape[1:])
        return image.flip(-1) if self.flip and torch.rand(()) < 0.5 else image, label

    def file_of(self, index: int) -> Path | None:
        return None if self.items is None else self.items[index][0]

    def _load(self, index: int) -> tuple[Tensor, int]:
        if self.items is not None:
            return as_input(self.read(self.items[index][0]), *self.view), self.items[index][1]
        scenes = (draw_scene(index, f"{self.split}{attempt}", 64) for attempt in itertools.count())
        scene = next(scene for scene in scenes if len(scene.classes))
        shape = index % len(scene.classes)
        left, top, right, bottom = scene.boxes[shape].long().tolist()
        crop = scene.image[:, max(top - 3, 0) : bottom + 3, max(left - 3, 0) : right + 3]
        return as_input(crop, *self.view), int(scene.classes[shape])


def as_input(image: Tensor, size: int, mean: list[float], std: list[float]) -> Tensor:
    standardised: Tensor = T.normalize(T.center_crop(T.resize(image, [size]), [size, size]), mean, std)
    return standardised
