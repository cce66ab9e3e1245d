"""Label maps kept as pictures."""

import colorsys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepsup.recipes._files import is_lossy, load_upright

_GOLDEN_RATIO = 0.618  # as a step in hue, it keeps any run of classes far apart in colour
_RINGING = 64  # how far lossy compression may move a pixel from black or white
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)

Colour = tuple[int, ...]


@dataclass(frozen=True)
class Mask:
    """What one label file holds. Whether white is a class depends on the other files too.

    Args:
        values: ``(*S,)`` int64: palette indices, or grey or alpha values.
        white: which pixels are white, if all the others are black.
        colours: the palette's entries that are in use, by index.
    """

    values: Tensor
    white: Tensor | None = None
    colours: dict[int, Colour] = field(default_factory=dict)


def read_mask(path: Path) -> Mask:
    """A palette picture's indices, or else its grey values, or its alpha if only that says anything."""
    picture = load_upright(path)
    if (alpha := _alpha_alone(picture)) is not None:
        values = alpha
    elif is_lossy(path):
        values = _black_and_white(np.array(picture.convert("L")), path)
    elif picture.mode in ("P", "PA"):
        return _palette_mask(picture)
    elif len(picture.getbands()) == 1:
        values = np.array(picture)
    else:
        values = _grey(np.array(picture.convert("RGB")), path)
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        raise ValueError(f"{path} holds values that are not whole numbers. Save class numbers: 0, 1, 2, ...")
    labels = torch.from_numpy(values.astype(np.int64))
    top, marked = int(labels.max()), labels != 0
    two_tone = picture.mode == "1" or (top in (0, 255, 65535) and bool((labels[marked] == top).all()))
    return Mask(labels, marked if two_tone else None)


def write_mask(labels: Tensor, path: Path) -> None:
    """Save ``(H, W)`` labels as a palette PNG, in colour to the eye and class numbers to a program."""
    if labels.max() > 255:
        Image.fromarray(labels.numpy().astype(np.uint16)).save(path)
        return
    picture = Image.fromarray(labels.numpy().astype(np.uint8))
    colours = [colorsys.hsv_to_rgb(_GOLDEN_RATIO * label % 1, 0.7, 240) for label in range(1, 256)]
    picture.putpalette([0, 0, 0, *(round(part) for colour in colours for part in colour)])
    picture.save(path)


def _alpha_alone(picture: Image.Image) -> np.ndarray | None:
    """The alpha channel of a picture in one colour, if it varies or hides everything."""
    if picture.mode not in ("P", "PA", "LA", "RGBA") or not picture.has_transparency_data:
        return None
    pixels = np.array(picture.convert("RGBA"))
    colours, alpha = pixels[..., :3], pixels[..., 3]
    return alpha if (colours == colours[0, 0]).all() and not 0 < alpha.min() == alpha.max() else None


def _palette_mask(picture: Image.Image) -> Mask:
    indices = np.array(picture.getchannel(0))
    palette = np.reshape([*(picture.getpalette() or ()), *_BLACK * 256], (-1, 3))
    colours = {index: tuple(palette[index].tolist()) for index in np.unique(indices).tolist()}
    # With a colour waiting at index 1, this is an empty mask on a white background, and not a full one.
    empty = colours == {0: _WHITE} and len(set(palette[1])) > 1
    two_tone = set(colours.values()) <= {_BLACK, _WHITE} and not empty
    white = torch.from_numpy(palette[indices, 0] > 0) if two_tone else None
    return Mask(torch.from_numpy(indices).long(), white, colours)


def _grey(colours: np.ndarray, path: Path) -> np.ndarray:
    if (colours != colours[..., :1]).any():
        raise ValueError(
            f"{path} is in colour, which doesn't say each pixel's class number. "
            "Save it as a palette PNG, or as a grey one with the values 0, 1, 2, ..."
        )
    return colours[..., 0]


def _black_and_white(grey: np.ndarray, path: Path) -> np.ndarray:
    """Undo lossy compression's noise, which is possible only for a mask of two far-apart values."""
    between = (grey > _RINGING) & (grey < 255 - _RINGING)
    white = grey > 127
    if (grey.any() and not white.any()) or between.sum() > white.sum() / 4:
        raise ValueError(
            f"{path} has lossy compression, which alters class numbers, and is not black and white. "
            "Export the labels again as PNG."
        )
    return white * 255
