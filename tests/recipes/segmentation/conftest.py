import nibabel
import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def pictures(tmp_path):
    """Six pictures of differing sizes, whose labels 0, 1, 2 are their grey values over 100."""
    root = tmp_path / "mes données"
    (root / "images").mkdir(parents=True)
    (root / "labels").mkdir()
    for index in range(6):
        labels = np.random.default_rng(index).integers(3, size=(10 + index, 19 - index), dtype=np.uint8)
        Image.fromarray(labels * 100).save(root / "images" / f"{index}.png")
        Image.fromarray(labels).save(root / "labels" / f"{index}.png")
    return root


@pytest.fixture
def volumes(tmp_path):
    """Fifteen volumes of differing sizes, in the Decathlon's layout; three are for validation."""
    root = tmp_path / "task"
    (root / "imagesTr").mkdir(parents=True)
    (root / "labelsTr").mkdir()
    for index in range(15):
        labels = np.random.default_rng(index).integers(3, size=(7 + index % 3, 12, 9), dtype=np.uint8)
        for folder, voxels in (("imagesTr", labels * np.float32(50)), ("labelsTr", labels)):
            nibabel.Nifti1Image(voxels, np.diag([1, 2, 3, 1])).to_filename(root / folder / f"{index:02}.nii.gz")
    return root
