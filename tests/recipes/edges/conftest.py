import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat


def save_boundaries(path, people):
    """As the archive has them: a row of cells, each a struct."""
    cells = np.empty((1, len(people)), object)
    for index, person in enumerate(people):
        cells[0, index] = {
            "Segmentation": np.ones(person.shape, np.uint16),
            "Boundaries": person.astype(np.uint8),
        }
    with path.open("wb") as file:
        savemat(file, {"groundTruth": cells})


@pytest.fixture
def archive(tmp_path):
    """A folder with ``BSR/BSDS500/data``: two images a split, one upright, each with a bright column 10.

    All five people marked that column, two marked column 14, and one marked column 18.
    """
    root = tmp_path / "mes données"
    for split in ("train", "val", "test"):
        images, labels = (root / "BSR/BSDS500/data" / kind / split for kind in ("images", "groundTruth"))
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for name, size in (("1", (24, 36)), ("2", (36, 24))):
            people = np.zeros((5, *size), bool)
            people[:, :, 10] = people[:2, :, 14] = people[0, :, 18] = True
            Image.fromarray(people[-1] * np.uint8(255)).convert("RGB").save(
                images / f"{name}.jpg", quality=100, comment=split
            )
            save_boundaries(labels / f"{name}.mat", people)
    return root
