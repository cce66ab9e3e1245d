"""COCO annotation files."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from deepsup.recipes._data.files._finding import ImageFinder
from deepsup.recipes._data.files._folders import plain_name
from deepsup.recipes._data.files._images import image_size
from deepsup.recipes._data.files._text import read_json

_Item = TypeVar("_Item")
Box = tuple[float, float, float, float]  # x1, y1, x2, y2


class Annotation(NamedTuple):
    category: str
    box: Box | None
    keypoints: list[tuple[float, float]]  # NaN where unlabelled
    crowd: bool


class CocoImage(NamedTuple):
    height: int
    width: int
    annotations: list[Annotation]

    def cut(self, box: Box) -> Box | None:
        """The part of ``box`` that is in the image; ``None`` if that has no area."""
        left, top = max(box[0], 0.0), max(box[1], 0.0)
        right, bottom = min(box[2], float(self.width)), min(box[3], float(self.height))
        return (left, top, right, bottom) if right > left and bottom > top else None


class Coco(NamedTuple):
    """The keypoints' names of each category, in the order of their ids, and the images by path."""

    categories: dict[str, list[str]]
    images: dict[Path, CocoImage]


def check_size(path: Path, image: Tensor, size: Sequence[int]) -> Tensor:
    """The image, if it has the height and width at which it was labelled."""
    if tuple(image.shape[1:]) != tuple(size):
        raise ValueError(
            f"{path} was labelled at {size[1]}×{size[0]}, but is {image.shape[2]}×{image.shape[1]} when upright. "
            "Use the image as it was labelled, or export the labels again."
        )
    return image


def read_coco(file: Path, root: Path) -> Coco:
    """Categories of one name are one.

    The images are in the first of these that holds any: ``root/val2017`` or ``root/images/val2017`` for a
    file called ``instances_val2017.json``, the file's folder, its ``images/``, ``root``, and its ``images/``.
    """
    content = _load(file)
    split = file.stem.rpartition("_")[2]
    folders = [root / split, root / "images" / split, *_with_images(file.parent, root)]
    named = [entry for entry in content["images"] if isinstance(entry, dict) and "file_name" in entry]
    finder = ImageFinder(file, folders, [str(entry["file_name"]) for entry in named], by_name=True)

    categories: dict[str, tuple[str, list[str]]] = {}
    for entry in content["categories"]:
        with _blaming(file, "category", entry):
            keypoints = [plain_name(name) for name in entry.get("keypoints") or ()]
            categories[_new_id(entry, categories)] = plain_name(entry["name"]), keypoints

    images: dict[str, CocoImage] = {}
    owners: dict[Path, str] = {}
    for entry in content["images"]:
        with _blaming(file, "image", entry):
            key, path = _new_id(entry, images), finder.find(str(entry["file_name"]))
            stated = [round(float(entry.get(side) or 0)) for side in ("height", "width")]
            height, width = stated if all(stated) else image_size(path)
            images[key] = CocoImage(height, width, [])
            if (owner := owners.setdefault(path, key)) != key:
                raise ValueError(f"image {owner} is {path} too. List it once, with all its annotations.")
    for entry in content["annotations"]:
        with _blaming(file, "annotation", entry):
            image, category = _look_up(entry, "image_id", images), _look_up(entry, "category_id", categories)
            image.annotations.append(_annotation(entry, category[0]))
    by_id = sorted(categories, key=lambda key: (len(key), key))
    return Coco(dict(map(categories.__getitem__, by_id)), {path: images[key] for path, key in owners.items()})


def _with_images(*folders: Path) -> list[Path]:
    return [place for folder in folders for place in (folder, folder / "images")]


def _load(file: Path) -> dict[str, Any]:
    content: Any = read_json(file)
    for key in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise ValueError(f"{file} has no list of {key!r}. Export the labels in COCO's format.")
        if not content[key] and key != "annotations":
            raise ValueError(f"{file} has an empty list of {key!r}. Export the labels again.")
    return dict(content)


@contextmanager
def _blaming(file: Path, kind: str, entry: Any) -> Iterator[None]:
    if not isinstance(entry, dict):
        raise ValueError(f"{file} has {entry!r} where an object describes each {kind}. Remove it.")
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        fault = f"it has no {error}. Add it." if isinstance(error, KeyError) else error
        raise ValueError(f"{file}, {kind} {entry.get('id', 'without an id')}: {fault}") from None


def _id(value: Any) -> str:
    """Tools write the same id as 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _new_id(entry: dict[str, Any], known: dict[str, _Item]) -> str:
    if (key := _id(entry["id"])) in known:
        raise ValueError("an earlier one has the same id. Give each its own.")
    return key


def _look_up(entry: dict[str, Any], field: str, known: dict[str, _Item]) -> _Item:
    if (key := _id(entry[field])) not in known:
        raise ValueError(f"its {field} {key} is not in the file. Add that entry, or remove the annotation.")
    return known[key]


def _numbers(entry: dict[str, Any], field: str) -> list[float]:
    values = entry.get(field) or []
    if isinstance(values, list):
        with suppress(TypeError, ValueError):
            return [math.nan if value is None else float(value) for value in values]
    raise ValueError(f"its {field} is {values!r}. Write a flat list of numbers.")


def _annotation(entry: dict[str, Any], category: str) -> Annotation:
    box = None
    if numbers := _numbers(entry, "bbox"):
        if len(numbers) != 4 or not math.isfinite(sum(numbers)) or min(numbers[2:]) < 0:
            raise ValueError(f"its bbox is {entry['bbox']}. Write x, y, and a width and height of 0 or more.")
        attributes = entry.get("attributes")
        box = _corners(numbers, float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0)
    values = _numbers(entry, "keypoints")
    if len(values) % 3:
        raise ValueError(f"its keypoints are {len(values)} numbers. Write x, y and visibility for each.")
    keypoints = [
        (x, y) if visibility > 0 and math.isfinite(x + y) else (math.nan, math.nan)
        for x, y, visibility in zip(values[::3], values[1::3], values[2::3], strict=True)
    ]
    return Annotation(category, box, keypoints, bool(int(entry.get("iscrowd") or 0)))


def _corners(bbox: list[float], degrees: float) -> Box:
    """CVAT writes a turned box as it was before turning it about its centre. This is the upright one around it."""
    x, y, width, height = bbox
    cos, sin = (round(abs(part(math.radians(degrees))), 12) for part in (math.cos, math.sin))
    across, down = (width * cos + height * sin - width) / 2, (width * sin + height * cos - height) / 2
    return x - across, y - down, x + width + across, y + height + down
