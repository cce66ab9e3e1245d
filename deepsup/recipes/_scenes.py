"""Synthetic scenes, shapes on textured ground, on which every recipe trains without a download."""

import colorsys
import math
import zlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

CLASSES = ("circle", "square", "triangle", "star")

# Each outline after the circle: its number of tips, and how deep its sides are pinched (1 is straight).
_POLYGONS = {"square": (4, 1.0), "triangle": (3, 1.0), "star": (5, 0.62)}
_SMALLEST_SIZE = 16


@dataclass(frozen=True)
class Scene:
    """An image, and what each task should find in it.

    Coordinates are continuous: pixel ``[row, column]`` covers x from ``column`` to ``column + 1``.
    """

    image: Tensor
    """``(3, H, W)`` floats in [0, 1]."""
    labels: Tensor
    """``(H, W)`` int64: 0 for the ground, else 1 + the shape's index in ``CLASSES``."""
    edges: Tensor
    """``(H, W)`` booleans: each shape's outermost pixels, a closed line one pixel wide."""
    boxes: Tensor
    """``(N, 4)`` floats: x1, y1, x2, y2 around each shape's pixels."""
    classes: Tensor
    """``(N,)`` int64: each box's index in ``CLASSES``."""
    keypoints: Tensor
    """``(len(CLASSES), 2)`` floats: x, y of the centre of each class's shape, NaN where it is absent."""


def draw_scene(index: int, split: str, size: int) -> Scene:
    """Scene number ``index`` of ``split``, ``size`` pixels square.

    It holds at most one shape of each class, whole and apart from the others, and now and then none.
    Colour says nothing about class. The global random generator is neither read nor advanced.
    """
    if size < _SMALLEST_SIZE:
        raise ValueError(f"Synthetic scenes need a size of at least {_SMALLEST_SIZE} pixels, got {size}.")
    generator = torch.Generator().manual_seed(zlib.crc32(f"{split}/{index}".encode()))
    hue = _uniform(generator)
    discs = _lay_out(generator)

    centres = torch.arange(size) + 0.5
    x, y = centres[None, :], centres[:, None]
    image = _ground(generator, hue, x / size, y / size)
    labels = torch.zeros(size, size, dtype=torch.int64)
    keypoints = torch.full((len(CLASSES), 2), math.nan)
    for kind, disc in discs.items():
        centre_x, centre_y, radius = (size * share for share in disc)
        dx, dy = x - centre_x, y - centre_y
        distance = _signed_distance(CLASSES[kind], dx, dy, radius, _uniform(generator, 0, math.tau))
        paint = _colour(hue + _uniform(generator, 0.15, 0.85), _uniform(generator, 0.5, 0.8), 0.92)
        light = 1 - 0.08 * (dx + dy) / radius
        # The share of a pixel that the shape covers, to first order: this is the anti-aliasing.
        image = image.lerp(paint * light, (0.5 - distance).clamp(0, 1))
        labels.masked_fill_(distance < 0, kind + 1)
        keypoints[kind] = torch.tensor([centre_x, centre_y])
    image = (image + 0.012 * torch.randn(size, size, generator=generator)).clamp(0, 1)

    classes = torch.tensor(sorted(discs), dtype=torch.int64)
    boxes = torch.tensor([_box(labels == kind + 1) for kind in classes]).reshape(-1, 4)
    return Scene(image, labels, _outlines(labels), boxes, classes, keypoints)


def _uniform(generator: torch.Generator, low: float = 0.0, high: float = 1.0) -> float:
    return low + (high - low) * torch.rand((), generator=generator).item()


def _colour(hue: float, saturation: float, value: float) -> Tensor:
    return torch.tensor(colorsys.hsv_to_rgb(hue % 1, saturation, value)).view(3, 1, 1)


def _lay_out(generator: torch.Generator) -> dict[int, tuple[float, float, float]]:
    """For each class that appears, the x, y and radius of the disc around it, as shares of the side."""
    discs: dict[int, tuple[float, float, float]] = {}
    if _uniform(generator) < 0.05:
        return discs
    for kind in torch.randperm(len(CLASSES), generator=generator).tolist():
        if _uniform(generator) < 0.2:
            continue
        for draws in torch.rand(20, 3, generator=generator).tolist():
            # A circle fills its disc and the others about half of theirs, so it gets a smaller one.
            radius = (0.15 + 0.11 * draws[0]) * (0.75 if CLASSES[kind] == "circle" else 1)
            x, y = (0.5 + (draw - 0.5) * (0.94 - 2 * radius) for draw in draws[1:])
            if all(math.dist((x, y), other[:2]) > radius + other[2] + 0.02 for other in discs.values()):
                discs[kind] = (x, y, radius)
                break
    return discs


def _ground(generator: torch.Generator, hue: float, x: Tensor, y: Tensor) -> Tensor:
    """Two dusky tints in clouds, crossed by ripples that bend with the clouds."""
    clouds = torch.zeros(y.numel(), x.numel())
    for cells, strength in ((3, 0.25), (7, 0.14), (17, 0.08)):
        noise = torch.randn(1, 1, cells, cells, generator=generator)
        clouds += strength * F.interpolate(noise, clouds.shape, mode="bicubic")[0, 0]
    angle, waves = _uniform(generator, 0, math.pi), _uniform(generator, 8, 16)
    ripples = torch.sin(math.tau * waves * (x * math.cos(angle) + y * math.sin(angle)) + 7 * clouds)
    dark, pale = _colour(hue, 0.45, 0.25), _colour(hue + 0.08, 0.3, 0.48)
    return dark.lerp(pale, (0.5 + clouds).clamp(0, 1)) + 0.025 * ripples


def _signed_distance(shape: str, dx: Tensor, dy: Tensor, radius: float, turn: float) -> Tensor:
    """Pixels from the outline, negative inside, of a shape whose tips lie ``radius`` from its centre."""
    reach = torch.hypot(dx, dy)
    if shape == "circle":
        return reach - radius
    tips, pinch = _POLYGONS[shape]
    # By symmetry every point folds into the wedge between a tip and the next notch, where the
    # outline is one straight line.
    wedge = math.pi / tips
    angle = ((torch.atan2(dy, dx) + turn) % (2 * wedge) - wedge).abs()
    notch = pinch * radius * math.cos(wedge)
    across, along = notch * math.sin(wedge), radius - notch * math.cos(wedge)
    return ((reach * angle.cos() - radius) * across + reach * angle.sin() * along) / math.hypot(across, along)


def _box(mask: Tensor) -> list[float]:
    (top, left), (bottom, right) = (corner.tolist() for corner in mask.nonzero().aminmax(dim=0))
    return [float(left), float(top), right + 1.0, bottom + 1.0]


def _outlines(labels: Tensor) -> Tensor:
    around = F.pad(labels, (1, 1, 1, 1))
    inner = labels > 0
    for neighbour in (around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]):
        inner &= neighbour == labels
    return (labels > 0) & ~inner
