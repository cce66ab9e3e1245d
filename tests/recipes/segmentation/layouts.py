"""Small made-up copies of public data sets' layouts. A case's image shows its classes, as 0, 100 and 200."""

import json
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from PIL import Image

NAMES = ["background", "cat", "dog"]
COLOURS = np.array([[0, 0, 0], [250, 50, 83], [50, 183, 250]], np.uint8)


class Made(NamedTuple):
    sizes: dict  # of the splits
    names: list
    input: str  # for prediction
    results: dict  # for each file that prediction writes, the labels that it should equal
    ignore_index: int | None = None


def classes(seed, size=(16, 24)):
    return np.random.default_rng(seed).integers(3, size=size, dtype=np.uint8)


def save(path, values, palette=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name.endswith((".nii", ".nii.gz")):
        nibabel.Nifti1Image(values, np.diag([-1, 2, 3, 1])).to_filename(path)
        return path
    picture = Image.fromarray(values)
    if palette is not None:
        picture.putpalette(palette.tobytes())
    picture.save(path, quality=100, optimize=False)
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def load(path):
    return np.asarray(nibabel.load(path).dataobj if ".nii" in path.suffixes else Image.open(path))


def nnunet(root):
    results = {}
    for index in range(5):
        labels = classes(index, (8, 12, 8))
        save(root / f"imagesTr/BRATS_{index:03}_0000.nii.gz", labels * np.float32(100))
        save(root / f"imagesTr/BRATS_{index:03}_0001.nii.gz", 200 - labels * np.float32(100))
        results[f"BRATS_{index:03}.nii.gz"] = save(root / f"labelsTr/BRATS_{index:03}.nii.gz", labels)
    about = {"channel_names": {"0": "T1", "1": "T2"}, "labels": {name: i for i, name in enumerate(NAMES)}}
    write(root / "dataset.json", json.dumps(about))
    return Made({"train": 4, "val": 1}, NAMES, "imagesTr", results)


def decathlon(root):
    results = {}
    for index in (1, 2, 10, 11, 20):
        labels = classes(index, (8, 12, 8))
        save(root / f"imagesTr/liver_{index}.nii.gz", labels * np.float32(100))
        write(root / f"imagesTr/._liver_{index}.nii.gz", "macOS")
        results[f"liver_{index}.nii.gz"] = save(root / f"labelsTr/liver_{index}.nii.gz", labels)
    save(root / "imagesTs/liver_30.nii.gz", labels * np.float32(100))
    write(root / "dataset.json", json.dumps({"labels": dict(enumerate(NAMES))}))
    return Made({"train": 4, "val": 1}, NAMES, "imagesTr", results)


def cityscapes(root):
    results = {}
    for seed, place in enumerate(["train/aachen", "train/aachen", "train/bonn", "val/lindau", "test/berlin"]):
        labels, city = classes(seed), Path(place).name
        name = f"{place}/{city}_{seed:06}_000019"
        save(root / f"leftImg8bit/{name}_leftImg8bit.png", labels * 100)
        save(root / f"gtFine/{name}_gtFine_color.png", COLOURS[labels])
        save(root / f"gtFine/{name}_gtFine_instanceIds.png", labels * np.uint16(1000))
        write(root / f"gtFine/{name}_gtFine_polygons.json", "{}")
        ids = save(root / f"gtFine/{name}_gtFine_labelIds.png", np.array([7, 8, 11], np.uint8)[labels])
        results[f"{name}_leftImg8bit.png"] = ids
    return Made({"train": 3, "val": 1}, ["road", "sidewalk", "building"], "leftImg8bit", results)


def voc(root):
    results, inner = {}, root / "VOCdevkit/VOC2012"
    palette = np.concatenate([COLOURS, np.full((253, 3), 224, np.uint8)])
    for index in range(6):
        labels, name = classes(index), f"2007_{index:06}"
        save(inner / f"JPEGImages/{name}.jpg", labels * 100)
        write(inner / f"Annotations/{name}.xml", "<annotation/>")
        results[f"{name}.png"] = None
        if index < 5:  # most of VOC's images have boxes alone
            labels[0] = 255
            results[f"{name}.png"] = save(inner / f"SegmentationClass/{name}.png", labels, palette)
            save(inner / f"SegmentationObject/{name}.png", labels // 2, palette)
    for split, indices in {"train": (0, 2, 4), "val": (1, 3), "trainval": range(5)}.items():
        write(inner / f"ImageSets/Segmentation/{split}.txt", "".join(f"2007_{index:06}\n" for index in indices))
    return Made({"train": 3, "val": 2}, ["0", "1", "2"], "VOCdevkit/VOC2012/JPEGImages", results, 255)


def ade20k(root):
    results = {}
    for seed, name in enumerate([*(f"training/ADE_train_{i:08}" for i in (1, 2, 3)), "validation/ADE_val_00000001"]):
        save(root / f"images/{name}.jpg", classes(seed) * 100)
        results[f"{name}.png"] = save(root / f"annotations/{name}.png", classes(seed))
    write(root / "objectInfo150.txt", "Idx\tRatio\tTrain\tVal\tName\n")
    return Made({"train": 3, "val": 1}, ["0", "1", "2"], "images", results)


def cvat(root):
    results = {}
    for index in range(5):
        save(root / f"JPEGImages/frame {index}.PNG", classes(index) * 100)
        save(root / f"SegmentationObject/frame {index}.png", COLOURS[classes(index) // 2])
        results[f"frame {index}.png"] = save(root / f"SegmentationClass/frame {index}.png", COLOURS[classes(index)])
    lines = [f"{name}:{','.join(map(str, colour))}::" for name, colour in zip(NAMES, COLOURS, strict=True)]
    write(root / "labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *lines]))
    write(root / "ImageSets/Segmentation/default.txt", "".join(f"frame {index}\n" for index in range(5)))
    return Made({"train": 4, "val": 1}, NAMES, "JPEGImages", results)


def side_by_side(root):
    results = {}
    for seed, name in enumerate(["p1/p1_1", "p1/p1_10", "p2/p2_1", "p3/p3_1", "p4/p4_1", "p5/p5_1"]):
        save(root / f"{name}.tif", classes(seed) * 100)
        results[f"{name}.png"] = save(root / f"{name}_mask.png", np.array([0, 128, 255], np.uint8)[classes(seed)])
    return Made({"train": 5, "val": 1}, ["0", "128", "255"], "**/*.tif", results)


VOLUMES = (nnunet, decathlon)
ALL = (*VOLUMES, cityscapes, voc, ade20k, cvat, side_by_side)
