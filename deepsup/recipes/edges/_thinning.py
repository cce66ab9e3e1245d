"""From a soft edge map to lines one pixel wide: non-maximum suppression, and morphological thinning."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

_BORDER = 5  # pixels over which a map fades in from the image's frame
_MARGIN = 1.01  # a neighbour has to be this much stronger to suppress a pixel

# (row, column) steps to the eight neighbours, anticlockwise from the east.
_RING = ((0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1))


def suppress(edges: Tensor) -> Tensor:
    """Keep the crest of each ridge of an ``(H, W)`` map, by the method of Dollár and Zitnick (2015).

    The map is smoothed a little. A pixel stays unless one of the two points a pixel away, across the
    ridge, is stronger.
    """
    edges = _smooth(edges.float(), radius=1)
    if min(edges.shape) < 2:
        return edges
    slope_y, slope_x = torch.gradient(_smooth(edges, radius=4))
    yy, xy = torch.gradient(slope_y)
    (xx,) = torch.gradient(slope_x, dim=1)
    across = torch.atan(torch.where(xy > 0, -yy, yy) / (xx + 1e-5)).nan_to_num()

    height, width = edges.shape
    y = torch.arange(height, device=edges.device)[:, None]
    x = torch.arange(width, device=edges.device)
    sides = torch.tensor([1, -1], device=edges.device)[:, None, None]
    points = torch.stack([(x + sides * across.cos()) / (width - 1), (y + sides * across.sin()) / (height - 1)], dim=-1)
    neighbours = F.grid_sample(edges.expand(2, 1, -1, -1), 2 * points - 1, padding_mode="border", align_corners=True)
    crest = edges * _MARGIN >= neighbours.amax((0, 1))

    fade_y = (torch.minimum(y, height - 1 - y) / _BORDER).clamp(max=1)
    fade_x = (torch.minimum(x, width - 1 - x) / _BORDER).clamp(max=1)
    return edges * crest * fade_y * fade_x


def _smooth(plane: Tensor, radius: int) -> Tensor:
    """Convolve both axes with a triangle of ``2 * radius + 1`` taps."""
    taps = (radius + 1 - torch.arange(-radius, radius + 1).abs()).to(plane) / (radius + 1) ** 2
    for _ in range(2):
        padded = F.pad(plane[None], (radius, radius), mode="replicate")[0]
        plane = (padded.unfold(1, len(taps), 1) * taps).sum(-1).T
    return plane


def _removable(turn: int) -> NDArray[np.bool_]:
    """For each of the 256 rings of neighbours, whether Guo and Hall's (1989) rule removes the centre.

    The rule has two passes, which peel opposite sides: ``turn`` is 0 or 4 steps round the ring.
    """
    ring = np.roll((np.arange(256) >> np.arange(8)[:, None] & 1).astype(bool), -turn, axis=0)
    side, corner, next_side = ring[0::2], ring[1::2], np.roll(ring[0::2], -1, axis=0)
    keeps_connected = (~side & (corner | next_side)).sum(0) == 1
    company = np.minimum((side | corner).sum(0), (corner | next_side).sum(0))
    exposed = ~((ring[1] | ring[2] | ~ring[7]) & ring[0])
    return np.asarray(keeps_connected & (company >= 2) & (company <= 3) & exposed)


_PASSES = (_removable(0), _removable(4))


def thin(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Peel an ``(H, W)`` mask down to lines one pixel wide, as MATLAB's ``bwmorph(mask, "thin", Inf)``."""
    padded = np.pad(mask, 1)
    on = padded.reshape(-1)
    steps = np.array([row * padded.shape[1] + column for row, column in _RING])
    pixels = np.flatnonzero(on)
    rings = np.zeros(on.size, np.uint8)
    for bit, step in enumerate(steps):
        rings |= np.roll(on, -step) * np.uint8(1 << bit)

    # Only the rings round a removed pixel change, so each pass costs one look-up for each pixel left.
    while True:
        before = len(pixels)
        for removable in _PASSES:
            goes = removable[rings[pixels]]
            gone, pixels = pixels[goes], pixels[~goes]
            on[gone] = False
            for bit, step in enumerate(steps):
                rings[gone - step] &= np.uint8(255 - (1 << bit))
        if len(pixels) == before:
            return padded[1:-1, 1:-1]
