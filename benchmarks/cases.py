"""Listing and splitting a data set's cases, at two sizes."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from deepsup.recipes.classification import ClassificationData
from deepsup.recipes.detection import DetectionData
from deepsup.recipes.segmentation import SegmentationData

from .measure import Bench, ratio, table

_PER_PATIENT = 20


def tables(bench: Bench) -> Iterator[str]:
    small = 100 if bench.quick else 10_000
    times: dict[str, list[float]] = {}
    for count in (small, 10 * small):
        with TemporaryDirectory() as folder:
            for name, make in _layouts(Path(folder), count).items():
                times.setdefault(name, []).append(bench.time(partial(_split, make), calls=1))
    rows = [[name, f"{few:.2f}", f"{many:.2f}", ratio(many, few)] for name, (few, many) in times.items()]
    yield table("Listing and splitting", ["layout", f"{small:,} cases, s", f"{10 * small:,} cases, s", "growth"], rows)


def _split(make: Callable[[], Any]) -> None:
    assert make().has_split("val")


def _layouts(root: Path, count: int) -> dict[str, Callable[[], Any]]:
    """The files hold a few bytes each: without ``verify``, none is decoded."""
    names = [f"p{index // _PER_PATIENT}/{index}" for index in range(count)]
    for index, name in enumerate(names):
        in_a_class = f"classes/c{index // 10 % 100}/{index}.png"
        for path in (f"seg/images/{name}.png", f"seg/masks/{name}_mask.png", in_a_class):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(name)
    (root / "labels.csv").write_text(
        "file,label\n" + "".join(f"seg/images/{n}.png,{i % 7}\n" for i, n in enumerate(names))
    )
    images = [{"id": i, "file_name": f"seg/images/{name}.png", "width": 9, "height": 9} for i, name in enumerate(names)]
    boxes = [{"id": i, "image_id": i, "category_id": 1, "bbox": [1, 1, 5, 5]} for i in range(count)]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "box"}]}
    (root / "boxes.json").write_text(json.dumps(coco))
    return {
        "class folders": lambda: ClassificationData(root / "classes", verify=False),
        "a CSV file": lambda: ClassificationData(root, labels="labels.csv", verify=False),
        "COCO JSON": lambda: DetectionData(root, verify=False),
        "images and masks, by patient": lambda: SegmentationData(root / "seg", patch_size=(8, 8), verify=False),
    }
