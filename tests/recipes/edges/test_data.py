import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from deepsup.recipes.edges import EdgeData
from tests.recipes.edges.conftest import save_boundaries

DATA = "BSR/BSDS500/data"


def validation(root, **options):
    data = EdgeData(root, **options)
    data.prepare_data()
    data.setup("validate")
    return list(data.val_dataloader())


def pack(folder, path):
    with tarfile.open(path, "w:gz") as tar:
        tar.add(folder, folder.name)
    return path


@pytest.mark.parametrize("level", [".", "BSR", "BSR/BSDS500", DATA, f"{DATA}/images", f"{DATA}/groundTruth/val"])
def test_any_level_of_the_archive_gives_whole_images(archive, level):
    batches = validation(archive / level)
    assert [batch["image"].shape for batch in batches] == [(1, 3, 24, 36), (1, 3, 36, 24)]
    assert batches[0]["boundaries"][0, :, 0].sum(1).tolist() == [3, 2, 1, 1, 1]


@pytest.mark.parametrize(("consensus", "labels"), [(0.2, [1, 1, 1]), (0.4, [1, 1, 2]), (1, [1, 2, 2])])
def test_pixels_short_of_the_consensus_are_labelled_2(archive, consensus, labels):
    expected = torch.zeros(1, 1, 24, 36)
    expected[..., [10, 14, 18]] = torch.tensor(labels).float()
    assert torch.equal(validation(archive, consensus=consensus)[0]["edges"], expected)


@pytest.mark.parametrize("zoom", [1.0, 2.0, 0.1])
def test_training_crops_keep_labels_on_the_image_and_follow_the_seed(archive, zoom):
    data = EdgeData(archive, size=24, zoom=(zoom, zoom), consensus=1, batch_size=2)
    data.setup("fit")

    def epochs():
        torch.manual_seed(1)
        return [batch for _ in range(8) for batch in data.train_dataloader()]

    images, edges = (torch.cat([batch[key] for batch in epochs()]) for key in ("image", "edges"))
    assert edges.shape == (16, 1, 24, 24)
    assert torch.equal(images[:, :1] > 0.5, edges == 1)
    assert len((edges == 1).unique(dim=0)) > 3


def test_clutter_and_other_spellings_change_nothing(archive):
    clean = validation(archive)
    images, labels = archive / DATA / "images/val", archive / DATA / "groundTruth/val"
    for clutter in (images / "Thumbs.db", images / "._1.jpg", labels / "._1.mat"):
        clutter.write_bytes(b"\0\5")
    (labels / "1.mat").rename(labels / "1e\u0301.MAT")
    (images / "1.jpg").rename(images / "1\u00e9.JPG")
    Image.open(images / "2.jpg").convert("RGBA").save(images / "2.png")
    (images / "2.jpg").unlink()
    torch.testing.assert_close(validation(archive), clean, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("path", "spoil", "message"),
    [
        ("groundTruth/val/2.mat", lambda path: path.unlink(), r"2\.jpg has no labels"),
        ("groundTruth/val/2.mat", lambda path: path.write_bytes(path.read_bytes()[:200]), r"2\.mat is not a"),
        (
            "groundTruth/val/2.mat",
            lambda path: save_boundaries(path, np.ones((1, 5, 6))),
            r"2\.mat.*\(5, 6\)",
        ),
        ("images/val/2.jpg", lambda path: path.write_text("<html>"), r"2\.jpg"),
        ("groundTruth/test/2.mat", lambda path: path.unlink(), r"2\.jpg has no labels"),
        ("images/val", shutil.rmtree, "val"),
        ("groundTruth", shutil.rmtree, "does not hold BSDS500.*download"),
    ],
)
def test_a_bad_file_is_named_before_training(archive, path, spoil, message):
    spoil(archive / DATA / path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        EdgeData(archive).setup("fit")


def test_a_folder_without_test_images_has_no_test(archive):
    assert len(EdgeData(archive).test_dataloader()) == 2
    shutil.rmtree(archive / DATA / "images/test")
    assert EdgeData(archive).test_dataloader() == []


def test_download_happens_on_request_and_once(archive, tmp_path):
    packed, root = pack(archive / "BSR", tmp_path / "bsr.tgz"), tmp_path / "new/place"
    with pytest.raises(FileNotFoundError, match="download=true"):
        validation(root, url=packed.as_uri())
    torch.testing.assert_close(validation(root, download=True, url=packed.as_uri()), validation(archive))
    packed.unlink()
    assert len(validation(root, download=True, url=packed.as_uri())) == 2


def test_a_broken_download_leaves_nothing_behind(archive, tmp_path):
    packed, root = pack(archive / "BSR", tmp_path / "bsr.tgz"), tmp_path / "new"
    packed.write_bytes(packed.read_bytes()[:-300])
    with pytest.raises(OSError, match=r"Could not get BSDS500 from .*bsr\.tgz"):
        validation(root, download=True, url=packed.as_uri())
    pack(archive / DATA / "images", packed)
    with pytest.raises(ValueError, match=r"Check data\.url"):
        validation(root, download=True, url=packed.as_uri())
    assert not list(root.iterdir())


@pytest.mark.parametrize("options", [{"download": True}, {"consensus": 3}, {"zoom": (2, 1)}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EdgeData(**options)


def test_without_a_root_the_scenes_are_synthetic_and_splits_differ(archive):
    data = EdgeData(scenes=32, size=32)
    (val,), (test,) = data.val_dataloader(), data.test_dataloader()
    assert data.synthetic
    assert not EdgeData(archive).synthetic
    assert val["edges"].shape == val["boundaries"].shape == (4, 1, 32, 32)
    assert not torch.equal(val["image"], test["image"])


@pytest.mark.data
def test_the_real_validation_split(real_data):
    data = EdgeData(real_data / "bsds500")
    data.setup("validate")
    assert len(data.val_dataloader()) == 100
    assert 0.005 < (next(iter(data.val_dataloader()))["edges"] == 1).float().mean() < 0.05
