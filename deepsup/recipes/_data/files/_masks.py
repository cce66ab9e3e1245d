"""Label maps kept as images or volumes."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepsup.recipes._data.files._folders import is_volume
from deepsup.recipes._data.files._images import Stored, load
from deepsup.recipes._data.files._volumes import read_label_volume

_GOLDEN_RATIO = 0.618  # as a step in hue, it keeps any run of classes far apart in colour
_RINGING = 64  # how far lossy compression may move a pixel from black or white
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)

Colour = tuple[int, ...]


@dataclass(frozen=True)
class Mask:
    """What one label file holds. Whether white is a class depends on the other files too.

    Args:
        values: ``(*S,)`` int64: palette indices, or grey or alpha values, or colours as ``0xRRGGBB``.
        white: which pixels are white, if all the others are black.
        colours: the palette's entries that are in use, by index.
        is_colour: whether the values are colours.
    """

    values: Tensor
    white: Tensor | None = None
    colours: dict[int, Colour] = field(default_factory=dict)
    is_colour: bool = False

    def as_colours(self) -> Tensor:
        if self.is_colour:
            return self.values
        if not self.colours:
            return self.values * packed((1, 1, 1)) if self.white is None else self.white * packed(_WHITE)
        return torch.tensor([packed(self.colours.get(index, _BLACK)) for index in range(256)])[self.values]


def packed(colour: Sequence[int]) -> int:
    red, green, blue = colour
    return red << 16 | green << 8 | blue


def unpacked(colour: int) -> Colour:
    return tuple(colour.to_bytes(3, "big"))


def read_mask(path: Path) -> Mask:
    """A palette image's indices, or else its grey values or colours, or its alpha if only that says anything."""
    if is_volume(path):
        return Mask(read_label_volume(path))
    header, image = load(path)
    if isinstance(image, Stored):
        values, is_one_bit = image.values[..., : header.bands], image.values.dtype == bool
    elif (alpha := _alpha_alone(image)) is not None:
        values, is_one_bit = alpha, False
    elif header.is_lossy:
        values, is_one_bit = _black_and_white(np.array(image.convert("L")), path), False
    elif image.mode in ("P", "PA") and header.format != "GIF":  # writers renumber a GIF's palette
        return _palette_mask(image)
    else:
        is_grey = len(image.getbands()) == 1 and image.mode != "P"
        values = np.array(image) if is_grey else _on_black(np.array(image.convert("RGBA")), path)
        is_one_bit = image.mode == "1"
    values = np.atleast_3d(values)
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        raise ValueError(f"{path} holds values that are not whole numbers. Save class numbers: 0, 1, 2, ...")
    if (values != values[..., :1]).any():
        if values.shape[2] != 3 or values.min() < 0 or values.max() > 255:
            raise ValueError(f"{path} has bands that differ, and are no 8-bit colours. Save one band of class numbers.")
        return Mask(torch.from_numpy(values.astype(np.int64) @ [1 << 16, 1 << 8, 1]), is_colour=True)
    labels = torch.from_numpy(values[..., 0].astype(np.int64, order="C"))
    top, marked = int(labels.max()), labels != 0
    two_tone = is_one_bit or (top in (0, 255, 65535) and bool((labels[marked] == top).all()))
    return Mask(labels, marked if two_tone else None)


def write_mask(labels: Tensor, path: Path, colours: Sequence[Sequence[int]] | None = None) -> None:
    """Save ``(H, W)`` labels as a palette PNG, in colour to the eye and class numbers to a program."""
    if labels.max() > 255:
        Image.fromarray(labels.numpy().astype(np.uint16)).save(path)
        return
    image = Image.fromarray(labels.numpy().astype(np.uint8))
    colours = colours or [_BLACK, *(colour_of(label) for label in range(1, 256))]
    image.putpalette([part for colour in colours[:256] for part in colour])
    image.save(path)


def colour_of(label: int) -> Colour:
    return tuple(map(round, colorsys.hsv_to_rgb(_GOLDEN_RATIO * label % 1, 0.7, 240)))


def _alpha_alone(image: Image.Image) -> np.ndarray | None:
    """The alpha channel of an image in one colour, or of black strokes, if it varies or hides everything."""
    if image.mode not in ("P", "PA", "LA", "RGBA") or not image.has_transparency_data:
        return None
    pixels = np.array(image.convert("RGBA"))
    colours, alpha = pixels[..., :3], pixels[..., 3]
    is_one_colour = (colours == colours[0, 0]).all() or (alpha.min() == 0 and not colours[alpha > 0].any())
    return alpha if is_one_colour and not 0 < alpha.min() == alpha.max() else None


def _on_black(pixels: np.ndarray, path: Path) -> np.ndarray:
    """What is transparent is background, whatever colour the file keeps there."""
    colours, alpha = pixels[..., :3], pixels[..., 3]
    if alpha.min() > 0:
        return colours
    if not colours[alpha == 255].any(1).all():
        raise ValueError(
            f"{path} has black and other colours on a transparent layer, so black may be a class or the background. "
            "Save the mask on a background of one colour, without transparency."
        )
    return np.where(alpha[..., None] > 0, colours, 0)


def _palette_mask(image: Image.Image) -> Mask:
    indices = np.array(image.getchannel(0))
    palette = np.reshape([*(image.getpalette() or ()), *_BLACK * 256], (-1, 3))
    if image.has_transparency_data:  # what is transparent is background
        palette[np.unique(indices[np.array(image.convert("RGBA"))[..., 3] == 0])] = _BLACK
    colours = {index: tuple(palette[index].tolist()) for index in np.unique(indices).tolist()}
    # With a colour waiting at index 1, this is an empty mask on a white background, and not a full one.
    empty = colours == {0: _WHITE} and len(set(palette[1])) > 1
    two_tone = set(colours.values()) <= {_BLACK, _WHITE} and not empty
    white = torch.from_numpy(palette[indices, 0] > 0) if two_tone else None
    return Mask(torch.from_numpy(indices).long(), white, colours)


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
