"""Images with a ragged list of boxes: from COCO JSON, or synthetic."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2.functional import resize

from deepsup.recipes._coco import CocoImage, read_coco
from deepsup.recipes._files import examples, warn
from deepsup.recipes._labels import LabelledData, Labels, choose_file
from deepsup.recipes._loading import make_loader
from deepsup.recipes._pictures import read_image
from deepsup.recipes._scenes import draw_scene
from deepsup.recipes.detection._grid import Objects

_Sample = tuple[Tensor, Objects]
_SCENES = {"train": 2048, "val": 128, "test": 512}


class DetectionData(LabelledData[CocoImage]):
    """Batches of ``(B, 3, size, size)`` images, with a list of each image's objects, as ``GridLoss`` takes.

    Args:
        root: The folder of the images and labels; ``None`` for the synthetic scenes.
        labels: The COCO JSON file, from ``root``. The default is the only one in it or in ``annotations/``.
        val_labels: Without it, every fifth image of ``labels`` is for validation.
        test_labels: Without it, the test split is the validation split.
        size: Images are stretched to this height and width.
        crop: Training cuts up to this share off an image's height and width.
        flip: Whether training mirrors half of the images.
        verify: Read every picture before training, so that a broken one is named at once.

    >>> images, objects = next(iter(DetectionData(batch_size=2).val_dataloader()))
    >>> images.shape, len(objects), list(objects[0])
    (torch.Size([2, 3, 112, 112]), 2, ['boxes', 'labels', 'iscrowd'])
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        labels: str | None = None,
        val_labels: str | None = None,
        test_labels: str | None = None,
        size: int = 112,
        crop: float = 0.2,
        flip: bool = True,
        batch_size: int = 16,
        num_workers: int = 0,
        verify: bool = True,
    ) -> None:
        super().__init__(root, labels, val_labels, test_labels, verify)
        if not 0 <= crop < 1:
            raise ValueError(f"data.crop is the share of a side that may be cut off: from 0 to below 1, not {crop}.")
        self.size, self.crop, self.flip = size, crop, flip
        self.batch_size, self.num_workers = batch_size, num_workers

    @property
    def class_names(self) -> list[str]:
        """The categories in the order of their ids: a label is an index into this list."""
        return list(self._splits[0])

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def _read(self, root: Path, name: str | None) -> Labels[CocoImage]:
        file = choose_file(root, name, "*.json", "annotations/*.json")
        labels = _read_boxes(file, root)
        used = {annotation.category for image in labels.items.values() for annotation in image.annotations}
        if name == self._files[0] and (empty := [each for i, each in enumerate(labels.names) if i not in used]):
            warn(f"{file} has no box of {examples(map(repr, empty))}. Each stays a class, which nothing can learn.")
        return labels

    def _loader(self, split: str, items: list[CocoImage] | None) -> DataLoader[_Sample]:
        samples = _Samples(split, items, self.size, self.crop, self.flip)
        return make_loader(self, samples, self.batch_size, trains=split == "train", collate_fn=_collate)


class _Samples(Dataset[_Sample]):
    def __init__(self, split: str, images: list[CocoImage] | None, size: int, crop: float, flip: bool) -> None:
        self.split, self.images, self.size, self.crop, self.flip = split, images, size, crop, flip

    def __len__(self) -> int:
        return _SCENES[self.split] if self.images is None else len(self.images)

    def file_of(self, index: int) -> Path | None:
        return None if self.images is None else self.images[index].path

    def __getitem__(self, index: int) -> _Sample:
        if self.images is None:
            scene = draw_scene(index, self.split, self.size)
            image, crowd = scene.image, torch.zeros_like(scene.classes)
            objects = {"boxes": scene.boxes, "labels": scene.classes, "iscrowd": crowd}
        else:
            image, objects = read_image(self.images[index].path), _objects(self.images[index])
        if self.split == "train":
            image, objects = _augment(image, objects, self.crop, self.flip)
        height, width = image.shape[-2:]
        boxes = (objects["boxes"] / torch.tensor([width, height, width, height])).clamp(0, 1)
        return resize(image, [self.size, self.size]), {**objects, "boxes": boxes}


def _read_boxes(file: Path, root: Path) -> Labels[CocoImage]:
    coco = read_coco(file, root)
    boxes = [(image, annotation.box) for image in coco.images for annotation in image.annotations]
    if not boxes:
        raise ValueError(f"{file} has no annotations. Label at least one object.")
    for image, box in boxes:
        if box is None:
            raise ValueError(f"{file} has an annotation of {image.path} without a bbox. Add it, or remove it.")
    if all(box is not None and max(box) <= 2 for _, box in boxes):
        raise ValueError(f"The boxes in {file} look like fractions of the image. COCO's are in pixels.")
    if flat := [image.path for image, box in boxes if box is not None and image.cut(box) is None]:
        if len(flat) == len(boxes):
            raise ValueError(f"No box in {file} has any area inside its image. Write x, y, width and height in pixels.")
        warn(f"Leaving out the boxes without area inside their image in {file}: {len(flat)}, the first in {flat[0]}.")
    return Labels([category.name for category in coco.categories], {image.path: image for image in coco.images})


def _objects(image: CocoImage) -> Objects:
    kept = [replace(each, box=box) for each in image.annotations if each.box and (box := image.cut(each.box))]
    return {
        "boxes": torch.tensor([each.box for each in kept]).reshape(-1, 4),
        "labels": torch.tensor([each.category for each in kept], dtype=torch.int64),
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
