"""Pictures with one class each."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import functional as T

from deepsup.recipes._files import warn
from deepsup.recipes._labels import LabelledData, Labels
from deepsup.recipes._loading import make_loader
from deepsup.recipes._pictures import read_image
from deepsup.recipes._scenes import draw_scene
from deepsup.recipes.classification._listings import read_classes, split_folder

_Item = tuple[Path, int]
_SCENES = {"train": 2048, "val": 512, "test": 512}
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, which most pretrained networks expect


class ClassificationData(LabelledData[_Item]):
    """Batches of standardised ``(B, 3, size, size)`` pictures, and their class numbers.

    Args:
        root: The folder of the pictures; ``None`` for the shapes of the synthetic scenes.
        labels: A CSV file or a folder of class folders, from ``root``. The default is ``train/``, else ``root``'s own
            folders, else its only CSV file.
        val_labels: The default is ``val/``, and without that every fifth picture.
        test_labels: The default is ``test/``, and without that the validation split.
        size: A picture's shorter side is brought to this, and its centre cut out.
        shift: Training moves a picture by up to this share of its side.
        flip: Whether training mirrors half of the pictures.
        cache: Keep every picture in memory, at 12 bytes a pixel.
        verify: Read every picture before training, so that a broken one is named at once.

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
        size: int = 32,
        mean: Sequence[float] = MEAN,
        std: Sequence[float] = STD,
        shift: float = 0.125,
        flip: bool = True,
        cache: bool = False,
        batch_size: int = 64,
        num_workers: int = 0,
        verify: bool = True,
    ) -> None:
        names = {"train": labels, "val": val_labels, "test": test_labels}
        if root is not None:
            names = {split: name or split_folder(Path(root).expanduser(), split) for split, name in names.items()}
        super().__init__(root, names["train"], names["val"], names["test"], verify)
        if not 0 <= shift < 1:
            raise ValueError(f"data.shift is a share of the side: from 0 to below 1, not {shift}.")
        self.size, self.mean, self.std, self.shift, self.flip = size, list(mean), list(std), shift, flip
        self.cache, self.batch_size, self.num_workers = cache, batch_size, num_workers
        self._names: list[str] = []

    @property
    def class_names(self) -> list[str]:
        """Sorted, by value if all are numbers. A label is an index into this list."""
        return list(self._splits[0])

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def _read(self, root: Path, name: str | None) -> Labels[_Item]:
        """The training labels are read first, and name the classes."""
        classes = read_classes(root, name)
        found = set(classes.values())
        self._names = self._names or sorted(found, key=int if all(map(str.isdecimal, found)) else str)
        if unknown := sorted(found.difference(self._names)):
            raise ValueError(
                f"{name} has classes that training lacks: {unknown[:5]}. Spell them alike, or remove them."
            )
        if len(self._names) < 2:
            raise ValueError(f"{root / (name or '')} has only the class {self._names[0]!r}. Give it two or more.")
        if len({label.casefold().removesuffix(".0") for label in found}) < len(found):
            warn(f"Some classes of {root / (name or '')} differ only in case, or in a '.0'. They stay apart.")
        numbers = {label: number for number, label in enumerate(self._names)}
        return Labels(self._names, {path: (path, numbers[label]) for path, label in classes.items()})

    def _loader(self, split: str, items: list[_Item] | None) -> DataLoader[tuple[Tensor, int]]:
        return make_loader(self, _Samples(self, split, items), self.batch_size, trains=split == "train")


class _Samples(Dataset[tuple[Tensor, int]]):
    def __init__(self, data: ClassificationData, split: str, items: list[_Item] | None) -> None:
        self.split, self.items, self.shift, self.flip = split, items, round(data.shift * data.size), data.flip
        self.view = data.size, data.mean, data.std
        self.cached = [self._load(index) for index in range(len(self))] if data.cache else None

    def __len__(self) -> int:
        return _SCENES[self.split] if self.items is None else len(self.items)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.cached[index] if self.cached else self._load(index)
        if self.split != "train":
            return image, label
        top, left = torch.randint(2 * self.shift + 1, (2,)).tolist()
        image = T.crop(T.pad(image, [self.shift], padding_mode="reflect"), top, left, *image.shape[1:])
        return image.flip(-1) if self.flip and torch.rand(()) < 0.5 else image, label

    def file_of(self, index: int) -> Path | None:
        return None if self.items is None else self.items[index][0]

    def _load(self, index: int) -> tuple[Tensor, int]:
        if self.items is not None:
            return as_input(read_image(self.items[index][0]), *self.view), self.items[index][1]
        scenes = (draw_scene(index, f"{self.split}{attempt}", 64) for attempt in itertools.count())
        scene = next(scene for scene in scenes if len(scene.classes))
        shape = index % len(scene.classes)
        left, top, right, bottom = scene.boxes[shape].long().tolist()
        picture = scene.image[:, max(top - 3, 0) : bottom + 3, max(left - 3, 0) : right + 3]
        return as_input(picture, *self.view), int(scene.classes[shape])


def as_input(image: Tensor, size: int, mean: list[float], std: list[float]) -> Tensor:
    standardised: Tensor = T.normalize(T.center_crop(T.resize(image, [size]), [size, size]), mean, std)
    return standardised
