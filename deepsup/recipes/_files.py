"""Users' folders and pictures, read as people really have them."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")

_MAX_PIXELS = 100_000_000
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
_Item = TypeVar("_Item")


def list_files(folder: str | Path, suffixes: Iterable[str]) -> list[Path]:
    """The files directly in ``folder`` whose names end in one of ``suffixes``, in any case, sorted by name.

    Hidden files, such as the ``._photo.jpg`` that macOS leaves beside ``photo.jpg``, are left out.
    """
    folder, suffixes = Path(folder).expanduser(), tuple(suffix.lower() for suffix in suffixes)
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. Check the path.")
    visible = sorted((path for path in folder.iterdir() if path.name[0] != "."), key=lambda path: path.name)
    files = [path for path in visible if path.name.lower().endswith(suffixes) and not path.is_dir()]
    if not files:
        found = f"It holds {', '.join(path.name for path in visible[:3])}" if visible else "It is empty"
        raise FileNotFoundError(
            f"{folder} has no file that ends in {', '.join(suffixes)}. {found}"
            f"{' and more' if len(visible) > 3 else ''}. Put the files directly in it, or check the path."
        )
    return files


def stem_of(path: Path, suffixes: Iterable[str]) -> str:
    """The file's name without the longest of ``suffixes`` that it ends in, such as ``.nii.gz``, or else its own."""
    suffix = max((suffix for suffix in suffixes if path.name.lower().endswith(suffix)), key=len, default=path.suffix)
    return path.name[: len(path.name) - len(suffix)]


def read_image(path: str | Path) -> Tensor:
    """The picture as a viewer shows it: ``(3, H, W)`` floats in [0, 1], upright, without its alpha channel.

    Integers are divided by the largest value of their type, 255 or 65535.
    """
    picture = load_upright(path)
    if picture.mode == "F" or picture.mode.startswith("I"):
        # Pillow's own conversion would clip these at 255.
        white = 1 if picture.mode == "F" else 65535
        grey = torch.from_numpy(np.array(picture, dtype=np.float32))
        if not (grey.min() >= 0 and grey.max() <= white):
            raise ValueError(
                f"{path} has values from {grey.min():g} to {grey.max():g}, where 0 to {white} is expected. "
                "Save it with 8 or 16 bits a pixel, or as floats from 0 to 1."
            )
        return (grey / white).repeat(3, 1, 1)
    if picture.mode == "P":
        picture = picture.convert("RGBA")  # straight to RGB, a palette with transparency draws a warning
    return torch.from_numpy(np.array(picture.convert("RGB"))).permute(2, 0, 1).contiguous() / 255


def load_upright(path: str | Path) -> Image.Image:
    """The decoded picture in its own mode, turned as its EXIF orientation says."""
    with _opened(path) as picture:
        picture.load()
        return ImageOps.exif_transpose(picture)


def image_size(path: str | Path) -> tuple[int, int]:
    """The height and width that ``read_image`` gives, from the file's header."""
    return size_and_turn(path)[0]


def size_and_turn(path: str | Path) -> tuple[tuple[int, int], bool]:
    """``image_size``, and whether an EXIF tag turns or mirrors the picture."""
    with _opened(path) as picture:
        width, height = picture.size
        orientation = picture.getexif().get(ExifTags.Base.Orientation)
        # Pillow reports a TIFF's size upright already.
        if picture.format != "TIFF" and orientation in _SIDEWAYS:
            width, height = height, width
        return (height, width), orientation in range(2, 9)


def is_lossy(path: str | Path) -> bool:
    """Whether compression may have altered the pixels, going by the file's content and not by its name."""
    with _opened(path) as picture:
        if picture.format == "WEBP":
            return _has_lossy_chunk(Path(path).expanduser())
        compression = picture.info.get("compression")
        return picture.format in ("JPEG", "MPO", "AVIF") or compression in ("jpeg", "tiff_jpeg", "webp")


def split_fifths(items: Sequence[_Item]) -> tuple[list[_Item], list[_Item]]:
    """The items for training, and every fifth one (index 4, 9, ...) for validation."""
    return [item for index, item in enumerate(items) if index % 5 != 4], list(items[4::5])


def _has_lossy_chunk(webp: Path) -> bool:
    """Pillow doesn't say which of its two codecs a WebP file uses."""
    with webp.open("rb") as file:
        file.seek(12)
        while (chunk := file.read(8)) and not chunk.startswith(b"VP8 "):
            length = int.from_bytes(chunk[4:], "little")
            file.seek(length + length % 2, os.SEEK_CUR)
    return bool(chunk)


def _refuse_stack(picture: Image.Image) -> None:
    """A second page of the same size is another slice or channel; a smaller one is only a preview."""
    if getattr(picture, "is_animated", False):
        size = picture.size
        picture.seek(1)
        if picture.size == size:
            raise ValueError("it is a stack of pages, and each needs a file of its own")
        picture.seek(0)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(), Path(path).expanduser().open("rb") as file:
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # it starts below our limit
            with Image.open(file) as picture:
                if picture.width * picture.height > _MAX_PIXELS:
                    raise Image.DecompressionBombError
                if picture.format == "TIFF":
                    _refuse_stack(picture)
                yield picture
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has more than {_MAX_PIXELS:,} pixels. Cut it into tiles, or shrink it.") from None
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no image {path}. Check the path.") from None
    except (OSError, SyntaxError, ValueError) as error:
        reason = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise ValueError(f"{path} can't be read as an image ({reason}). Replace it or remove it.") from error
