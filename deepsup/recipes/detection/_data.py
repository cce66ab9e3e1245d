"""Images with a ragged list of boxes: from COCO JSON, or synthetic."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2.functional import resize

from deepsup.recipes._data._case import Case, Listing
from deepsup.recipes._data._label_files import LabelFileData, coco_file_of
from deepsup.recipes._data._preview import CaseStatistics, Drawing
from deepsup.recipes._data._split import Folding
from deepsup.recipes._data.files._coco import CocoImage, check_size, read_coco
from deepsup.recipes._data.files._finding import choose_file
from deepsup.recipes._data.files._folders import examples, name_from, warn
from deepsup.recipes._scenes import draw_scene
from deepsup.recipes.detection._grid import Objects

_Sample = tuple[Tensor, Objects]
_SCENES = {"train": 2048, "val": 128, "test": 512}


class DetectionData(LabelFileData):
    """Batches of ``(B, 3, size, size)`` images, with a list of each image's objects, as ``GridLoss`` takes.

    Args:
        root: The folder of the images and labels; ``None`` for the synthetic scenes.
        labels: The COCO JSON file, from ``root``. The default is the only one in it, in ``annotations/`` or in
            ``train/``.
        val_labels: The default is the one in ``val/``, or a split that the data set states, and without that a fold.
        test_labels: Likewise in ``test/``, and without that there is no test.
        fold: Of ``folds``, for validation. By default the last of five: every fifth group.
        group: What keeps cases on one side: ``"folder"``, ``"case"``, a CSV column, or a regular expression.
        size: Images are stretched to this height and width.
        crop: Training cuts up to this share off an image's height and width.
        flip: Whether training mirrors half of the images.
        verify: Read every image before training, so that a broken one is named at once.

    >>> images, objects = next(iter(DetectionData(batch_size=2).val_dataloader()))
    >>> images.shape, len(objects), list(objects[0])
    (torch.Size([2, 3, 112, 112]), 2, ['boxes', 'labels', 'iscrowd'])
    """

    _counted = "boxes"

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
        size: int = 112,
        crop: float = 0.2,
        flip: bool = True,
        batch_size: int = 16,
        num_workers: int = 0,
        verify: bool = True,
    ) -> None:
        files, folding = (labels, val_labels, test_labels), Folding(fold, folds, group)
        super().__init__(root, files, folding, verify=verify, batch_size=batch_size, num_workers=num_workers)
        if not 0 <= crop < 1:
            raise ValueError(f"data.crop is the share of a side that may be cut off: from 0 to below 1, not {crop}.")
        self.size, self.crop, self.flip = size, crop, flip

    @property
    def class_names(self) -> list[str]:
        """The categories in the order of their ids: a label is an index into this list."""
        return self._names

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def _read(self, root: Path, name: str | None) -> Listing:
        return _read_boxes(choose_file(root, name, "*.json", "annotations/*.json"), root)

    def _own_labels(self, root: Path, split: str) -> str | None:
        return coco_file_of(root, split, self._sources["labels"])

    def _verify(self, case: Case) -> None:
        _image_of(case, self._read_image)

    def _dataset(self, split: str, cases: list[Case] | None, *, trains: bool) -> Dataset[_Sample]:
        numbers = {name: number for number, name in enumerate(self._names)}
        if unknown := {each.category for case in cases or () for each in case.labels.annotations} - numbers.keys():
            warn(f"Leaving out the boxes of {examples(sorted(unknown))}: the checkpoint has no such classes.")
        augment = partial(_augment, crop=self.crop, flip=self.flip) if trains else None
        return _Samples(split, cases, numbers, self.size, self._read_image, augment)

    def _loader(self, dataset: Any, *, trains: bool, **options: Any) -> DataLoader[_Sample]:
        return super()._loader(dataset, trains=trains, collate_fn=_collate)

    def _statistics(self, case: Case) -> CaseStatistics:
        return CaseStatistics.of(
            Counter(each.category for each in case.labels.annotations), self._read_image(case.images[0])
        )

    def _drawing(self, sample: _Sample) -> Drawing:
        found = zip(sample[1]["labels"].tolist(), sample[1]["boxes"].tolist(), strict=True)
        return Drawing(sample[0], boxes=[(label, self._names[label], box) for label, box in found])


@dataclass
class _Samples(Dataset[_Sample]):
    split: str
    cases: list[Case] | None
    numbers: Mapping[str, int]
    size: int
    read: Callable[[Path], Tensor]
    augment: Callable[[Tensor, Objects], _Sample] | None

    def __len__(self) -> int:
        return _SCENES[self.split] if self.cases is None else len(self.cases)

    def file_of(self, index: int) -> Path | None:
        return None if self.cases is None else self.cases[index].images[0]

    def __getitem__(self, index: int) -> _Sample:
        if self.cases is None:
            scene = draw_scene(index, self.split, self.size)
            image, crowd = scene.image, torch.zeros_like(scene.classes)
            objects = {"boxes": scene.boxes, "labels": scene.classes, "iscrowd": crowd}
        else:
            image, objects = _image_of(self.cases[index], self.read), _objects(self.cases[index].labels, self.numbers)
        if self.augment is not None:
            image, objects = self.augment(image, objects)
        height, width = image.shape[-2:]
        boxes = (objects["boxes"] / torch.tensor([width, height, width, height])).clamp(0, 1)
        return resize(image, [self.size, self.size]), {**objects, "boxes": boxes}


def _image_of(case: Case, read: Callable[[Path], Tensor]) -> Tensor:
    return check_size(case.images[0], read(case.images[0]), case.labels[:2])


def _read_boxes(file: Path, root: Path) -> Listing:
    coco = read_coco(file, root)
    boxes = [(path, annotation.box) for path, image in coco.images.items() for annotation in image.annotations]
    if not boxes:
        raise ValueError(f"{file} has no annotations. Label at least one object.")
    for path, box in boxes:
        if box is None:
            raise ValueError(f"{file} has an annotation of {path} without a bbox. Add it, or remove it.")
    if all(box is not None and max(box) <= 2 for _, box in boxes):
        raise ValueError(f"The boxes in {file} look like fractions of the image. COCO's are in pixels.")
    if flat := [path for path, box in boxes if box is not None and coco.images[path].cut(box) is None]:
        if len(flat) == len(boxes):
            raise ValueError(f"No box in {file} has any area inside its image. Write x, y, width and height in pixels.")
        warn(f"Leaving out the boxes without area inside their image in {file}: {len(flat)}, the first in {flat[0]}.")
    cases = [Case(name_from(root, path), (path,), image) for path, image in coco.images.items()]
    return Listing(cases, list(coco.categories))


def _objects(image: CocoImage, numbers: Mapping[str, int]) -> Objects:
    known = (each for each in image.annotations if each.category in numbers)
    kept = [each._replace(box=box) for each in known if each.box and (box := image.cut(each.box))]
    return {
        "boxes": torch.tensor([each.box for each in kept]).reshape(-1, 4),
        "labels": torch.tensor([numbers[each.category] for each in kept], dtype=torch.int64),
        "iscrowd": torch.tensor([each.crowd for each in kept], dtype=torch.int64),
    }


def _augment(image: Tensor, objects: Objects, crop: float, flip: bool) -> _Sample:
    """A random part of the image, perhaps mirrored, with the objects whose centres are in it."""
    whole = torch.tensor([image.shape[2], image.shape[1]])
    extent = (whole * (1 - crop * torch.rand(2))).ceil().long()
    corner = (torch.rand(2) * (whole - extent + 1)).long()
    (left, top), (width, height) = corner.tolist(), extent.tolist()
    image, boxes = image[:, top : top + height, left : left + width], objects["boxes"] - corner.repeat(2)
    if flip and torch.rand(()) < 0.5:
        image = image.flip(-1)
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    kept = ((centres >= 0) & (centres <= extent)).all(-1) | objects["iscrowd"].bool()
    return image, {key: values[kept] for key, values in {**objects, "boxes": boxes}.items()}


def _collate(samples: list[_Sample]) -> tuple[Tensor, list[Objects]]:
    return torch.stack([image for image, _ in samples]), [objects for _, objects in samples]
