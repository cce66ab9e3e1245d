"""Tiny data sets and inputs at a given path, for each recipe."""

import shutil
import tempfile
from pathlib import Path

import pytest

from tests.recipes.coco import coco_content, write_coco, write_image
from tests.recipes.keypoints.test_deeplabcut import CLEAN


def write_data(experiment, root):
    root.parent.mkdir(parents=True, exist_ok=True)
    _WRITERS[experiment](root)
    return root


def write_inputs(experiment, folder):
    """Files to predict on."""
    if experiment == "unet3d":
        with tempfile.TemporaryDirectory() as scratch:
            scans = sorted(write_data(experiment, Path(scratch, "task")).glob("imagesTr/*"))
            folder.mkdir(parents=True)
            shutil.copy(scans[0], folder)
    else:
        write_image(folder / "a.png", box=(4, 4, 20, 12))


def _from_fixture(fixture, root):
    with tempfile.TemporaryDirectory() as scratch:
        shutil.move(fixture.__wrapped__(Path(scratch)), root)


def _bsds500(root):
    pytest.importorskip("scipy")
    from tests.recipes.edges.conftest import archive

    _from_fixture(archive, root)


def _pictures(root):
    pytest.importorskip("nibabel")
    from tests.recipes.segmentation.conftest import pictures

    _from_fixture(pictures, root)


def _volumes(root):
    pytest.importorskip("nibabel")
    from tests.recipes.segmentation.conftest import volumes

    _from_fixture(volumes, root)


def _deeplabcut(root):
    frames = [write_image(root / f"labeled-data/video/{i}.png", box=(i + 1, 4, i + 17, 12)) for i in range(5)]
    rows = [f"{frame.relative_to(root)},{i + 1},4,{i + 16},11" for i, frame in enumerate(frames)]
    (root / "labeled-data/video/CollectedData_lab.csv").write_text("\n".join(CLEAN.splitlines()[:3] + rows), "utf-8")


def _coco(root):
    write_coco(root, coco_content())


def _class_folders(root):
    for split, count in (("train", 5), ("test", 2)):
        for i in range(count):
            write_image(root / f"{split}/left/{i}.png", box=(i, 4, i + 6, 12))
            write_image(root / f"{split}/right/{i}.png", box=(i + 14, 4, i + 20, 12))
    rows = [f"train/{side}/{i}.png,{side}" for side in ("left", "right") for i in range(5)]
    (root / "labels.csv").write_text("\n".join(["file,label", *rows]))


_WRITERS = {
    None: _bsds500,
    "hed_bsds500": _bsds500,
    "unet2d": _pictures,
    "smp_unet": _pictures,
    "unet3d": _volumes,
    "hourglass": _deeplabcut,
    "grid_detector": _coco,
    "classifier": _class_folders,
}
