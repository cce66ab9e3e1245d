"""Label maps kept as pictures."""

import colorsys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepsup.recipes._files import load_upright

_GOLDEN_RATIO = 0.618  # as a step in hue, it keeps any run of classes far apart in colour
_JPEG_RINGING = 64  # how far compression may move a pixel from black or white


def read_mask(path: Path, *, white_is_one: bool) -> Tensor:
    """``(H, W)`` int64: a palette picture's indices, or else its grey values.

    With ``white_is_one``, a mask in nothing but black and white reads as 0 and 1.
    """
    picture = load_upright(path)
    if path.suffix.lower() in (".jpg", ".jpeg"):
        values = _black_and_white(np.array(picture.convert("L")), path)
    elif len(picture.getbands()) == 1:
        values = np.array(picture)
    else:
        colours = np.array(picture.convert("RGB"))
        values = colours[..., 0]
        if (colours != values[..., None]).any():
            raise ValueError(
                f"{path} is in colour, which doesn't say each pixel's class number. "
                "Save it as a palette PNG, or as a grey one with the values 0, 1, 2, ..."
            )
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        raise ValueError(f"{path} holds values that are not whole numbers. Save class numbers: 0, 1, 2, ...")
    labels = torch.from_numpy(values.astype(np.int64))
    white = int(labels.max())
    if white_is_one and white in (255, 65535) and ((labels == 0) | (labels == white)).all():
        return labels // white
    return labels


def write_mask(labels: Tensor, path: Path) -> None:
    """Save ``(H, W)`` labels as a palette PNG, in colour to the eye and class numbers to a program."""
    if labels.max() > 255:
        Image.fromarray(labels.numpy().astype(np.uint16)).save(path)
        return
    picture = Image.fromarray(labels.numpy().astype(np.uint8))
    colours = [colorsys.hsv_to_rgb(_GOLDEN_RATIO * label % 1, 0.7, 240) for label in range(1, 256)]
    picture.putpalette([0, 0, 0, *(round(part) for colour in colours for part in colour)])
    picture.save(path)


def _black_and_white(grey: np.ndarray, path: Path) -> np.ndarray:
    """Undo JPEG's noise, which is possible only for a mask of two far-apart values."""
    between = (grey > _JPEG_RINGING) & (grey < 255 - _JPEG_RINGING)
    white = grey > 127
    if (grey.any() and not white.any()) or between.sum() > white.sum() / 4:
        raise ValueError(
            f"{path} is a JPEG that is not black and white, and JPEG alters class numbers. "
            "Export the labels again as PNG."
        )
    return white * 255
