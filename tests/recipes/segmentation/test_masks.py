import numpy as np
import pytest
import torch
from PIL import Image

from deepsup.recipes._data.files._masks import read_mask, write_mask
from deepsup.recipes._scenes import draw_scene
from deepsup.recipes.segmentation._labels._counting import count_classes
from deepsup.recipes.segmentation._labels._legend import Legend
from deepsup.recipes.segmentation._labels._numbering import Numbering

LABELS = draw_scene(1, "train", 48).labels.numpy().astype(np.uint8)


BLACK, WHITE, RED, GREEN = [0, 0, 0], [255, 255, 255], [255, 0, 0], [0, 255, 0]
SHAPES = (LABELS > 0).astype(np.uint8)


def with_palette(labels, palette=(0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128)):
    picture = Image.fromarray(labels)
    picture.putpalette(palette)
    return picture


def read_all(folder, pictures, ignore_index=None, num_classes=None):
    paths = [folder / f"{index}.png" for index in range(len(pictures))]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    numbering = (
        Numbering.stated(num_classes, ignore_index, Legend())
        if num_classes
        else count_classes(paths, ignore_index, Legend())
    )
    return np.stack([numbering.read(path).numpy() for path in paths])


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
    assert torch.equal(read_mask(tmp_path / name).values, torch.tensor(LABELS).long())


@pytest.mark.parametrize(
    ("name", "white"),
    [("a.png", True), ("a.png", np.uint8(255)), ("a.png", np.uint16(65535)), ("a.JPG", np.uint8(255))],
)
def test_black_and_white_is_background_and_one_class(tmp_path, name, white):
    Image.fromarray((LABELS > 0) * white).save(tmp_path / name)
    assert torch.equal(
        count_classes([tmp_path / name], None, Legend()).read(tmp_path / name), torch.tensor(LABELS > 0).long()
    )


@pytest.mark.parametrize(
    ("name", "picture", "message"),
    [
        ("numbers.jpg", Image.fromarray(LABELS), "has lossy"),
        ("greys.jpg", Image.fromarray(np.uint8([0, 128, 128, 128, 255])[LABELS]), "has lossy"),
        ("soft.tif", Image.fromarray(LABELS / np.float32(3)), "holds values that are not whole"),
    ],
)
def test_masks_that_do_not_say_the_class_are_refused(tmp_path, name, picture, message):
    picture.save(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        read_mask(tmp_path / name)


@pytest.mark.parametrize("classes", [2, 256, 300])
def test_written_masks_read_back(tmp_path, classes):
    labels = torch.arange(classes).repeat(2, 1)
    write_mask(labels, tmp_path / "a.png")
    assert torch.equal(read_mask(tmp_path / "a.png").values, labels)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.webp", {}),
        ("a.webp", {"icc_profile": b"odd"}),  # puts other chunks first
        ("a.tif", {"compression": "jpeg"}),
        ("a.png", {"format": "JPEG"}),
    ],
)
def test_lossy_masks_are_known_by_their_content(tmp_path, name, options):
    Image.fromarray(SHAPES * 255).save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_mask(tmp_path / name).values, SHAPES * 255)
    Image.fromarray(LABELS).save(tmp_path / name, **options)
    with pytest.raises(ValueError, match=f"{name} has lossy"):
        read_mask(tmp_path / name)


@pytest.mark.parametrize(("name", "options"), [("a.webp", {"lossless": True}), ("a.jpg", {"format": "PNG"})])
def test_lossless_masks_keep_their_numbers_under_any_name(tmp_path, name, options):
    Image.fromarray(LABELS).save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_mask(tmp_path / name).values, LABELS)


@pytest.mark.parametrize(("mode", "colour"), [("RGBA", "red"), ("RGBA", "black"), ("LA", "white")])
def test_a_mask_in_the_alpha_channel_is_read(tmp_path, mode, colour):
    pictures = [Image.new(mode, (48, 48), colour) for _ in range(2)]
    for picture, alpha in zip(pictures, (SHAPES * 255, SHAPES * 0), strict=True):
        picture.putalpha(Image.fromarray(alpha))
    pictures.append(with_palette(1 - SHAPES, RED + RED))
    pictures[-1].info["transparency"] = 1
    np.testing.assert_array_equal(read_all(tmp_path, pictures), [SHAPES, 0 * SHAPES, SHAPES])


@pytest.mark.parametrize("options", [{}, {"num_classes": 2}, {"ignore_index": 255}])
def test_black_and_white_palettes_go_by_colour(tmp_path, options):
    masks = [SHAPES, 0 * SHAPES, 0 * SHAPES + 1]
    pictures = [with_palette(1 - mask, WHITE + BLACK) for mask in masks] + [with_palette(SHAPES, BLACK + WHITE)]
    np.testing.assert_array_equal(read_all(tmp_path, pictures, **options), [*masks, SHAPES])


@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.parametrize(("palette", "last"), [(WHITE + BLACK + RED, 2), (WHITE + RED, 1)])
def test_a_white_background_among_colours_stays_background(tmp_path, palette, last, stated):
    masks = [0 * SHAPES, SHAPES, last * SHAPES]
    pictures = [with_palette(mask, palette) for mask in masks]
    np.testing.assert_array_equal(read_all(tmp_path, pictures, num_classes=last + 1 if stated else None), masks)


def test_one_colour_at_two_indices_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\(0, 255, 0\) has the index 2 in .*0\.png, but 1 in .*1\.png"):
        read_all(tmp_path, [with_palette(2 * SHAPES, BLACK + RED + GREEN), with_palette(SHAPES, BLACK + GREEN)])


@pytest.mark.parametrize("numbers", [[1], [1, 2]])
def test_white_among_class_numbers_is_not_a_class(tmp_path, numbers):
    masks = [SHAPES * number for number in (*numbers, 255)]
    pictures = [Image.fromarray(mask) for mask in masks]
    with pytest.raises(ValueError, match=rf"{len(numbers)}\.png holds the label 255.*data\.ignore_index=255"):
        read_all(tmp_path, pictures)
    np.testing.assert_array_equal(read_all(tmp_path, pictures, ignore_index=255), masks)
