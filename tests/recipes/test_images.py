import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image, PngImagePlugin

from deepsup.recipes._data.files._images import image_size, read_image

GREY = (np.arange(24, dtype=np.uint8) * 11).reshape(4, 6)
COLOUR = np.stack([GREY, GREY[::-1], 255 - GREY], axis=-1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("grey.BMP", Image.fromarray(GREY)),
        ("alpha.png", Image.fromarray(GREY).convert("LA")),
        ("palette.png", Image.fromarray(GREY).convert("P")),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("deep.tif", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("big-endian.tif", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2"))),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255)),
    ],
)
def test_every_kind_of_grey_reads_alike(tmp_path, name, picture):
    picture.save(tmp_path / name)
    torch.testing.assert_close(read_image(tmp_path / name), torch.tensor(GREY).expand(3, 4, 6) / 255)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_every_kind_of_colour_reads_alike(tmp_path, mode):
    picture = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    picture.save(tmp_path / "a.png", **({"transparency": bytes([200] * 24)} if mode == "P" else {}))
    assert torch.equal(read_image(tmp_path / "a.png"), torch.tensor(COLOUR).permute(2, 0, 1) / 255)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg", ".webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_to_pixels_and_size(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"a{suffix}"
    Image.fromarray(np.rot90(GREY, turns)).save(path, exif=exif, **({} if suffix == ".tif" else {"quality": 100}))
    assert image_size(path) == (4, 6)
    torch.testing.assert_close(read_image(path)[0], torch.tensor(GREY) / 255, atol=0.02, rtol=0)


def test_floats_of_unknown_range_are_refused(tmp_path):
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif has values from 0 to 253"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("kept", [0, 20, 60])
def test_a_corrupt_file_is_named(tmp_path, kept):
    path = tmp_path / "cut.png"
    Image.fromarray(COLOUR).save(path, compress_level=0)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.png can't be read"):
        read_image(path)


def test_a_tiff_may_hold_a_preview_but_not_a_stack(tmp_path):
    path, page = tmp_path / "a.tif", Image.fromarray(GREY)
    page.save(path, save_all=True, append_images=[page.reduce(2)])
    assert torch.equal(read_image(path)[0], torch.tensor(GREY) / 255)
    page.save(path, save_all=True, append_images=[page])
    with pytest.raises(ValueError, match=r"a\.tif .* stack of pages"):
        read_image(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        image_size(tmp_path / "gone.png")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("height", [10_001, 30_000])  # Pillow would warn of the one, and refuse the other
def test_too_large_a_picture_is_refused_from_its_header(tmp_path, height):
    Image.new("L", (1, 1)).save(tmp_path / "a.bmp")
    content = (tmp_path / "a.bmp").read_bytes()
    for name, rows in (("full.bmp", 10_000), ("over.bmp", height)):
        (tmp_path / name).write_bytes(content[:18] + np.array([10_000, rows], "<i4").tobytes() + content[26:])
    assert image_size(tmp_path / "full.bmp") == (10_000, 10_000)
    for read in (image_size, read_image):
        with pytest.raises(ValueError, match=r"over\.bmp has more than 100,000,000 pixels"):
            read(tmp_path / "over.bmp")


@pytest.mark.parametrize(
    ("options", "shown", "in_format_1"),
    [({"bitspersample": 12}, [0, 1], [0, 4095 / 65535]), ({"photometric": "miniswhite"}, [1, 0], [0, 1])],
)
def test_a_deep_tiff_is_as_a_viewer_shows_it(tmp_path, options, shown, in_format_1):
    values = np.array([[0, 2 ** options.get("bitspersample", 16) - 1]] * 2, np.uint16)
    try:
        tifffile.imwrite(path := tmp_path / "a.tif", values, **options)
    except NotImplementedError:
        pytest.skip("this imagecodecs reads 12 bits, but can't write them")
    assert read_image(path)[0, 0].tolist() == shown
    assert read_image(path, as_format_1=True)[0, 0].tolist() == pytest.approx(in_format_1)


def test_a_pngs_size_is_read_without_its_pixels(tmp_path, monkeypatch):
    Image.new("RGB", (6, 4)).save(plain := tmp_path / "a.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    tag, data = b"eXIf" + exif.tobytes()[6:], plain.read_bytes()
    chunk = (len(tag) - 4).to_bytes(4, "big") + tag + zlib.crc32(tag).to_bytes(4, "big")
    (turned := tmp_path / "b.png").write_bytes(data[:-12] + chunk + data[-12:])  # after the pixels
    assert image_size(turned) == read_image(turned).shape[1:] == (6, 4)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", None)
    assert image_size(plain) == (4, 6)


def test_the_limit_counts_the_values_of_all_bands(tmp_path):
    options = {"shape": (2000, 2000, 100), "dtype": np.uint8, "photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite(path := tmp_path / "a.tif", **options)  # sparse on disk
    with pytest.raises(ValueError, match="300,000,000 values"):
        image_size(path)
