"""Reading image files of any kind. Where Pillow would lose bits or bands, tifffile and libpng read them."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import tifffile
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

_MAX_PIXELS = 100_000_000  # of up to three bands
_SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap height and width
_MIRRORED = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}  # and the axes that each flips after that
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_LOSSY_TIFFS = ("OJPEG", "JPEG", "WEBP")


class Header(NamedTuple):
    """What an image holds, once it is upright.

    Attributes:
        bands: Without alpha. A palette counts as three.
        orientation: EXIF's, from 1 to 8.
    """

    size: tuple[int, int]
    bands: int
    has_alpha: bool
    orientation: int
    format: str
    is_lossy: bool


class Stored(NamedTuple):
    """Pixels ``(H, W, bands)`` as the file has them, any alpha last, and the value that is shown as white."""

    values: np.ndarray
    white: int
    is_inverted: bool = False  # TIFF's WhiteIsZero


def read_image(
    path: str | Path, channels: int = 3, window: Sequence[float] | None = None, *, as_format_1: bool = False
) -> Tensor:
    """The image as a viewer shows it: ``(channels, H, W)`` floats in [0, 1], upright.

    Integers are divided by the largest of their bits, unless ``window`` gives the stored values that become 0 and 1.
    Grey is repeated for three channels. Alpha, and bands after red, green and blue, are dropped unless ``channels``
    needs them.

    Args:
        as_format_1: As a network in a checkpoint of that format got it: any TIFF of over 8 bits as a plain one of 16.
    """
    header, decoded = load(path)
    values, white, is_inverted = decoded if isinstance(decoded, Stored) else _as_stored(decoded, header)
    if as_format_1 and (white > 255 or values.dtype.kind == "f"):
        white, is_inverted = 65535 if white > 255 else white, False
    if channels not in (3 * (header.bands != 2), header.bands, header.bands + header.has_alpha):
        raise ValueError(
            f"{path} has {header.bands} channels, but {channels} are wanted. Give every image the same channels."
        )
    image = torch.from_numpy(np.moveaxis(values[..., :channels], -1, 0).astype(np.float32, order="C"))
    if channels == 3 and header.bands == 1:
        image = image[:1].repeat(3, 1, 1)
    if window is not None:
        return windowed(image, window)
    if not (image.min() >= 0 and image.max() <= white):
        raise ValueError(
            f"{path} has values from {image.min():g} to {image.max():g}, where 0 to {white} is expected. Save it with "
            "8 or 16 bits a pixel, or as floats from 0 to 1. For segmentation, data.intensity_window can state a range."
        )
    return (white - image if is_inverted else image) / white


def windowed(values: Tensor, window: Sequence[float]) -> Tensor:
    """Scale in place, from 0 at the window's low end to 1 at its high end. NaN becomes 0."""
    low, high = window
    return values.sub_(low).div_(high - low).clamp_(0, 1).nan_to_num_(0)


def image_size(path: str | Path) -> tuple[int, int]:
    """The height and width that ``read_image`` gives."""
    return read_header(path).size


def read_header(path: str | Path) -> Header:
    with _opened(path) as (header, _):
        return header


def load(path: str | Path) -> tuple[Header, Image.Image | Stored]:
    """Decoded and upright: in Pillow's own mode where that holds all of it."""
    with _opened(path) as (header, decoded):
        if not isinstance(decoded, Image.Image):
            stored = _decode_tiff(decoded)
        elif _is_deep_png(decoded):
            import imagecodecs

            stored = Stored(imagecodecs.png_decode(Path(path).expanduser().read_bytes()), 65535)
        else:
            decoded.load()
            return header, ImageOps.exif_transpose(decoded)
    values = stored.values.swapaxes(0, 1) if header.orientation in _SIDEWAYS else stored.values
    return header, stored._replace(values=np.flip(values, _MIRRORED.get(header.orientation, ())))


def _as_stored(decoded: Image.Image, header: Header) -> Stored:
    if decoded.mode.startswith("I"):  # Pillow's own conversion would clip these at 255
        return Stored(np.array(decoded)[..., None], 65535)
    if decoded.mode == "F":
        return Stored(np.array(decoded)[..., None], 1)
    if decoded.mode == "P":
        decoded = decoded.convert("RGBA")  # straight to RGB, a palette with transparency draws a warning
    mode = ("L" if header.bands == 1 else "RGB") + "A" * header.has_alpha
    return Stored(np.atleast_3d(np.asarray(decoded.convert(mode))), 255)


def _decode_tiff(series: Any) -> Stored:
    page, values = series.keyframe, series.asarray().reshape(series.shape)
    values = np.atleast_3d(np.moveaxis(values, [series.axes.index(axis) for axis in "YX"], [0, 1]))
    bits = page.bitspersample
    white = 1 if values.dtype.kind == "f" else 2 ** min(bits, 16) - 1
    return Stored(values, white, page.photometric == tifffile.PHOTOMETRIC.MINISWHITE)


def _tiff_header(series: Any) -> Header | None:
    """``None`` for a TIFF that Pillow reads rightly."""
    page, lengths = series.keyframe, dict(zip(series.axes, series.shape, strict=True))
    extra = {axis: length for axis, length in lengths.items() if axis not in "YX" and length > 1}
    if len(extra) > 1 or not extra.keys() <= {"S", "C"}:
        raise ValueError("it is a stack of pages, where one page with all of an image's bands is expected")
    kind, has_alpha = page.photometric, tuple(page.extrasamples) in ((1,), (2,))
    if kind > tifffile.PHOTOMETRIC.RGB or getattr(page.compression, "name", "") in _LOSSY_TIFFS:
        return None
    bands = max(extra.values(), default=1) - has_alpha
    is_plain = page.dtype == np.uint8 and page.bitspersample == 8 and series.axes in ("YX", "YXS")
    if is_plain and (kind, bands) in ((tifffile.PHOTOMETRIC.MINISBLACK, 1), (tifffile.PHOTOMETRIC.RGB, 3)):
        return None
    orientation = int(page.tags.valueof("Orientation", 1))
    size = (lengths["X"], lengths["Y"]) if orientation in _SIDEWAYS else (lengths["Y"], lengths["X"])
    return Header(size, bands, has_alpha, orientation, "TIFF", is_lossy=False)


def _pillow_header(decoded: Any) -> Header:
    rawmode = str(decoded.tile[0][3]) if decoded.format == "PNG" else ""
    decoded.info["is_deep"] = rawmode in ("RGB;16B", "RGBA;16B", "LA;16B")  # the tile is gone once it is decoded
    is_lossy = decoded.format in ("JPEG", "MPO", "AVIF") or decoded.info.get("compression") in ("jpeg", "tiff_jpeg")
    is_grey = decoded.mode[0] in "1LIF" and decoded.mode != "LAB"
    # For a PNG, Pillow decodes all pixels to see whether a tag follows them.
    has_all_tags = decoded.format == "PNG" and not _has_late_tags(decoded.fp)
    exif = Image.Image.getexif(decoded) if has_all_tags else decoded.getexif()
    orientation = exif.get(ExifTags.Base.Orientation) or 1
    # Pillow reports a TIFF's size upright already.
    size = decoded.size if decoded.format != "TIFF" and orientation in _SIDEWAYS else decoded.size[::-1]
    bands = 1 if is_grey or rawmode == "LA;16B" else 3
    return Header(size, bands, decoded.mode.endswith("A"), orientation, decoded.format, is_lossy)


def _is_deep_png(decoded: Image.Image) -> bool:
    return bool(decoded.info["is_deep"])


def _has_late_tags(png: IO[bytes]) -> bool:
    """Whether a chunk after the pixels may hold an orientation."""
    start, place, is_late = png.tell(), 8, False
    try:
        while png.seek(place) and len(chunk := png.read(12)) == 12:
            is_late = is_late or chunk[4:8] == b"IDAT"
            if is_late and (chunk[4:8] == b"eXIf" or chunk[8:] in (b"Raw ", b"XML:", b"exif")):
                return True
            place += 12 + int.from_bytes(chunk[:4], "big")
        return False
    finally:
        png.seek(start)


def _has_lossy_chunk(webp: Path) -> bool:
    """Pillow doesn't say which of its two codecs a WebP file uses."""
    with webp.open("rb") as file:
        file.seek(12)
        while (chunk := file.read(8)) and not chunk.startswith(b"VP8 "):
            length = int.from_bytes(chunk[4:], "little")
            file.seek(length + length % 2, os.SEEK_CUR)
    return bool(chunk)


def _limit(height: int, width: int, bands: int = 3) -> None:
    if height * width * max(bands, 3) > 3 * _MAX_PIXELS:
        raise Image.DecompressionBombError


@contextmanager
def _opened(path: str | Path) -> Iterator[tuple[Header, Any]]:
    """The header, and Pillow's image or tifffile's series. A fault inside is raised with the file's name."""
    path = Path(path).expanduser()
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # it starts below our limit
            if file.read(4) in _TIFF_MAGIC:
                with tifffile.TiffFile(path) as tiff:
                    if (header := _tiff_header(tiff.series[0])) is not None:
                        _limit(*header.size, header.bands)
                        yield header, tiff.series[0]
                        return
            with Image.open(file) as decoded:
                _limit(*decoded.size)
                header = _pillow_header(decoded)
                yield header._replace(is_lossy=_has_lossy_chunk(path)) if decoded.format == "WEBP" else header, decoded
    except Image.DecompressionBombError:
        limit = f"{_MAX_PIXELS:,} pixels, or {3 * _MAX_PIXELS:,} values"
        raise ValueError(f"{path} has more than {limit}. Cut it into tiles, or shrink it.") from None
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no image {path}. Check the path.") from None
    except MemoryError:
        raise
    except Exception as error:  # each decoder has ways of its own to refuse a damaged file
        reason = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise ValueError(f"{path} can't be read as an image ({reason}). Replace it or remove it.") from error
