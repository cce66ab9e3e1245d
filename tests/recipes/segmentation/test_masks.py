import numpy as np
import pytest
import torch
from PIL import Image

from deepsup.recipes._scenes import draw_scene
from deepsup.recipes.segmentation._masks import read_mask, write_mask

LABELS = draw_scene(1, "train", 48).labels.numpy().astype(np.uint8)


def with_palette(labels):
    picture = Image.fromarray(labels)
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128])
    return picture


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("grey.png", Image.fromarray(LABELS)),
        ("palette.png", with_palette(LABELS)),
        ("palette.tif", with_palette(LABELS)),
        ("rgb.png", Image.fromarray(LABELS).convert("RGB")),
        ("rgba.png", Image.fromarray(LABELS).convert("RGBA")),
        ("deep.png", Image.fromarray(LABELS.astype(np.uint16))),
        ("wide.TIF", Image.fromarray(LABELS.astype(np.int32))),
        ("float.tiff", Image.fromarray(LABELS.astype(np.float32))),
    ],
)
def test_every_way_to_save_class_numbers_reads_alike(tmp_path, name, picture):
    picture.save(tmp_path / name)
    assert torch.equal(read_mask(tmp_path / name, white_is_one=True), torch.tensor(LABELS).long())


@pytest.mark.parametrize(
    ("name", "white"),
    [("a.png", True), ("a.png", np.uint8(255)), ("a.png", np.uint16(65535)), ("a.JPG", np.uint8(255))],
)
def test_black_and_white_is_background_and_one_class(tmp_path, name, white):
    Image.fromarray((LABELS > 0) * white).save(tmp_path / name)
    assert torch.equal(read_mask(tmp_path / name, white_is_one=True), torch.tensor(LABELS > 0).long())


@pytest.mark.parametrize(
    ("name", "picture", "message"),
    [
        ("colour.png", with_palette(LABELS).convert("RGB"), "is in colour"),
        ("numbers.jpg", Image.fromarray(LABELS), "is a JPEG"),
        ("greys.jpg", Image.fromarray(np.uint8([0, 128, 128, 128, 255])[LABELS]), "is a JPEG"),
        ("soft.tif", Image.fromarray(LABELS / np.float32(3)), "holds values that are not whole"),
    ],
)
def test_masks_that_do_not_say_the_class_are_refused(tmp_path, name, picture, message):
    picture.save(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        read_mask(tmp_path / name, white_is_one=True)


@pytest.mark.parametrize("classes", [2, 256, 300])
def test_written_masks_read_back(tmp_path, classes):
    labels = torch.arange(classes).repeat(2, 1)
    write_mask(labels, tmp_path / "a.png")
    assert torch.equal(read_mask(tmp_path / "a.png", white_is_one=False), labels)
