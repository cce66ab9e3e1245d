"""The data sets that the stored checkpoints were trained on.

A checkpoint knows its data by a digest, so these must come out the same, byte for byte, with any version of any
library: nothing is compressed, and no random generator is used. Add functions, and never change one.
"""

import hashlib
import json

import numpy as np
import pytest
from PIL import Image

SIDE = 32


def noise(key, *shape):
    """Whole numbers from 0 to 255 that depend on the key alone."""
    stream = hashlib.shake_128(key.encode()).digest(int(np.prod(shape)))
    return np.frombuffer(stream, np.uint8).reshape(shape).astype(int)


def boxes_of(case, size=(SIDE, SIDE)):
    """The corner and the sides of two boxes, in a place and of a size that are the case's own."""
    size = np.array(size)
    sides = size // 4 + noise(f"sides {case}", 2, len(size)) % (size // 4)
    return list(zip(noise(f"corners {case}", 2, len(size)) % (size - sides), sides, strict=True))


def labels_of(case, size=(SIDE, SIDE)):
    labels = np.zeros(size, np.uint8)
    for label, (corner, sides) in enumerate(boxes_of(case, size), start=1):
        labels[tuple(map(slice, corner, corner + sides))] = label
    return labels


def image_of(case):
    """A red box and a green one, under noise."""
    colours = np.array([[20, 20, 60], [140, 30, 30], [30, 140, 30]])
    return colours[labels_of(case)] + noise(f"image {case}", SIDE, SIDE, 3) // 3


def table(root):
    """Classes in a CSV file that is not sorted, and whose column ``split`` f076781 passed over."""
    rows = ["file,label,split"]
    for case in reversed(range(20)):
        _save_image(root / f"images/{case}.bmp", np.roll(image_of(case), case % 3, axis=2))
        rows.append(f"{case}.bmp,{('owl', 'cat', 'dog')[case % 3]},{('test', 'val', 'train', 'train')[case % 4]}")
    _save_text(root / "labels.csv", *rows)


def coco(root):
    """Boxes in one COCO file, whose ids have gaps and run against the order of the names."""
    images, annotations = [], []
    for case in range(10):
        _save_image(root / f"images/{case}.bmp", image_of(case))
        images.append({"id": 50 - case, "file_name": f"{case}.bmp", "width": SIDE, "height": SIDE})
        for category, ((y, x), (height, width)) in zip((3, 7), boxes_of(case), strict=True):
            box = [int(value) for value in (x, y, width, height)]
            annotations.append({"id": len(annotations), "image_id": 50 - case, "category_id": category, "bbox": box})
    categories = [{"id": 7, "name": "green"}, {"id": 3, "name": "red"}]
    _save_text(
        root / "boxes.json", json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


def outlines(root):
    """White edges on black."""
    for case in range(10):
        labels = labels_of(case)
        edges = (labels != np.roll(labels, 1, axis=0)) | (labels != np.roll(labels, 1, axis=1))
        _save_image(root / f"images/{case}.bmp", image_of(case))
        _save_image(root / f"edges/{case}.bmp", 255 * edges)


def deeplabcut(root):
    """The centres of the boxes, in the frames of two videos."""
    for video, cases in {"day": range(6), "night": range(6, 12)}.items():
        rows = ["scorer,lab,lab,lab,lab", "bodyparts,red,red,green,green", "coords,x,y,x,y"]
        for case in cases:
            frame = f"labeled-data/{video}/img{case}.bmp"
            _save_image(root / frame, image_of(case))
            centres = [(corner + sides / 2)[::-1] for corner, sides in boxes_of(case)]
            rows.append(",".join([frame, *(f"{value:.1f}" for value in np.concatenate(centres))]))
        _save_text(root / f"labeled-data/{video}/CollectedData_lab.csv", *rows)


def patients(root):
    """Three slices in a folder for each patient, which f076781 split by slice. The labels are 0, 100 and 200."""
    for case in range(15):
        name = f"patient{case // 3}/slice{case % 3}.bmp"
        _save_image(root / "images" / name, image_of(case))
        _save_image(root / "masks" / name, 100 * labels_of(case))


def nnunet(root):
    """Two channels, two folds that f076781 read only under ``data.fold``, and test cases that it passed over."""
    names = [f"case_{case:02}" for case in range(12)]
    for case, name in enumerate(names):
        part = "Tr" if case < 10 else "Ts"
        _save_image(root / f"labels{part}/{name}.bmp", labels_of(case))
        for channel in range(2):
            _save_image(root / f"images{part}/{name}_{channel:04}.bmp", image_of(case)[..., channel])
    legend = {"channel_names": {"0": "R", "1": "G"}, "labels": {"background": 0, "red": 1, "green": 2}}
    _save_text(root / "dataset.json", json.dumps(legend | {"numTraining": 10, "file_ending": ".bmp"}))
    folds = [{"train": names[3:10], "val": names[:3]}, {"train": names[:7], "val": names[7:10]}]
    _save_text(root / "splits_final.json", json.dumps(folds))


def volumes(root):
    """Scans with slices of 1 mm and of 3 mm, in both splits, which f076781 took voxel for voxel."""
    nibabel = pytest.importorskip("nibabel")
    for case in range(10):
        size, thickness = ((12, 12, 8), 3) if case % 3 == 0 else ((12, 12, 16), 1)
        labels = labels_of(case, size)
        scan = 200 * labels.astype(int) + noise(f"scan {case}", *size) - 10 * case
        for folder, values in {"imagesTr": scan.astype(np.int16), "labelsTr": labels}.items():
            volume = nibabel.Nifti1Image(values, np.diag([1.0, 1.0, thickness, 1.0]))
            volume.to_filename(_with_parents(root / folder / f"scan_{case}.nii"))


def digest_of(root):
    files = sorted((path.relative_to(root).as_posix(), path) for path in root.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(name.encode() + path.read_bytes() for name, path in files)).hexdigest()[:16]


def _save_image(path, values):
    Image.fromarray(values.astype(np.uint8)).save(_with_parents(path))


def _save_text(path, *lines):
    _with_parents(path).write_bytes("".join(f"{line}\n" for line in lines).encode())


def _with_parents(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
