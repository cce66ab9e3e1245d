"""One sample's input, heads and targets as a labelled contact sheet."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ...supervision._nested import widen
from ...supervision._rescale import resize
from ...supervision._traits import Traits, loss_name
from ...supervision.scoring._entry import Entry

_SIDE = 224  # of a tile, at most
_CAPTION = 24
_COLUMNS = 7
_IGNORED = (0.2, 0.25, 0.45)
_PALETTE = torch.tensor([(0.0, 0.0, 0.0), *(colorsys.hsv_to_rgb(i * 0.618 % 1, 0.7, 1.0) for i in range(255))])


def is_drawable(head: Entry) -> bool:
    return head.node.is_leaf and head.node.value.ndim in (4, 5)


def contact_sheet(image: Any, heads: Sequence[Entry], sample: int, title: str = "input") -> Any:
    """An ``(H, W, 3)`` array: the input, then each head above its target. Volumes show their middle slice."""
    columns: list[list[tuple[str, Tensor]]] = []
    if isinstance(image, Tensor) and image.ndim in (4, 5):
        plane = _plane(image[sample])
        columns.append([(title, _stretch(plane if len(plane) == 3 else plane[:1]))])
    for head in heads:
        value, target = head.pair()
        size = "x".join(map(str, value.shape[2:]))
        spatial = isinstance(target, Tensor) and target.shape[2 - value.ndim :] == value.shape[2:]
        if spatial and target.ndim == value.ndim - 1:
            target = target[:, None]
        left_out = _left_out(head.prepared().mask, value, sample)
        tiles = _tiles(
            _plane(value[sample]), _plane(target[sample]) if spatial else None, left_out, Traits(head.term.loss)
        )
        columns.append(list(zip([f"{head.name}  {size}", "target"], tiles, strict=False)))

    height, width = columns[0][0][1].shape[1:]
    height, width = (max(1, round(length * _SIDE / max(height, width))) for length in (height, width))
    cell_width, cell_height = max(width, 150, len(title) * _CAPTION // 2) + 2, height + _CAPTION
    rows = -(-len(columns) // _COLUMNS)
    sheet = Image.new("RGB", (min(len(columns), _COLUMNS) * cell_width, 2 * rows * cell_height), "white")
    for i, column in enumerate(columns):
        for j, (caption, tile) in enumerate(column):
            left, top = i % _COLUMNS * cell_width, (2 * (i // _COLUMNS) + j) * cell_height
            ImageDraw.Draw(sheet).text((left + 2, top + 1), caption, fill="black", font_size=_CAPTION - 6)
            tile = resize(tile, (height, width), "area" if tile.shape[-1] > width else "nearest", None)
            pixels = tile.nan_to_num().clamp(0, 1).mul(255).byte().expand(3, -1, -1).permute(1, 2, 0)
            sheet.paste(Image.fromarray(pixels.numpy()), (left, top + _CAPTION))
    return np.array(sheet)


def _plane(sample: Tensor) -> Tensor:
    sample = widen(sample.detach().as_subclass(Tensor)).cpu()
    return sample[:, sample.shape[1] // 2] if sample.ndim == 4 else sample


def _left_out(mask: Any, head: Tensor, sample: int) -> Tensor:
    """The pixels of a sample's plane that the mask counts in no channel."""
    if isinstance(mask, Tensor) and mask.ndim == head.ndim - 1:
        mask = mask[:, None]
    fits = isinstance(mask, Tensor) and mask.shape[2:] == head.shape[2:]
    return (_plane(mask[sample % len(mask)]) == 0).all(0) if fits else torch.tensor(False)


def _stretch(values: Tensor, like: Tensor | None = None) -> Tensor:
    low, high = (values if like is None else like).float().nan_to_num().aminmax()
    return (values.float() - low) / ((high - low) or 1)


def _tiles(head: Tensor, target: Tensor | None, left_out: Tensor, traits: Traits) -> list[Tensor]:
    """Classes in colour, logits as probabilities, and all else on the target's scale."""
    if target is None:
        return [_stretch(head.amax(0, keepdim=True))]
    ignore_index = traits.ignore_index
    ignored = (target.double() == (torch.nan if ignore_index is None else ignore_index)).any(0) | left_out
    target = target.float().masked_fill(ignored, 0)
    if len(target) > 1 and traits.activation == "softmax":
        target = target.argmax(0, keepdim=True)
    if len(head) > 1 and len(target) == 1:
        tiles = [_PALETTE[labels.long() % len(_PALETTE)].permute(2, 0, 1) for labels in (head.argmax(0), target[0])]
    elif _seems_to_take_logits(traits):
        tiles = [head.sigmoid().amax(0, keepdim=True), target.amax(0, keepdim=True)]
    else:
        head, target = (x if len(x) == 3 else x.amax(0, keepdim=True) for x in (head, target))
        tiles = [_stretch(head, target), _stretch(target)]
    return [tiles[0], torch.where(ignored, torch.tensor(_IGNORED)[:, None, None], tiles[1])]


def _seems_to_take_logits(traits: Traits) -> bool:
    """Whether the loss takes logits: by its name, unless its form is known. That is only good enough for an image."""
    if traits.form is not None:
        return traits.form != "values"
    return any(word in loss_name(traits.loss).lower() for word in ("bce", "logits", "dice", "focal"))
