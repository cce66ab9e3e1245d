"""Where the windows lie, and where a head's pixels lie in them."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from torch import Tensor

Sides = tuple[int, ...]


class Window(NamedTuple):
    """A box in one sample of the batch. It may reach past the input's end, which is then padded."""

    sample: int
    start: Sides
    sides: Sides


def box_of(values: Tensor, start: Sides, sides: Sides) -> Tensor:
    """A view of a box in the last axes, cut short where they end."""
    for axis, (low, side) in enumerate(zip(start, sides, strict=True), -len(start)):
        values = values.narrow(axis, low, min(side, values.shape[axis] - low))
    return values


def tile(samples: int, size: Sides, window: Sides, steps: Sides | None = None, *, pad: bool = False) -> list[Window]:
    """Windows that overlap by half and start at multiples of ``steps``. Without those they are MONAI's.

    Where a window can't both start at a multiple and end with the input, the last one is longer, or with ``pad``
    reaches past the end.
    """
    axes = [_spans(*axis, pad) for axis in zip(size, window, steps or (1,) * len(size), strict=True)]
    return [
        Window(sample, tuple(start for start, _ in spans), tuple(side for _, side in spans))
        for sample in range(samples)
        for spans in itertools.product(*axes)
    ]


def _spans(length: int, side: int, step: int, pad: bool) -> list[tuple[int, int]]:
    last = length - side
    *starts, end = sorted({start - start % step for start in (*range(0, last, max(side // 2, 1)), last)})
    spans = [(start, side) for start in starts]
    return [*spans, (end, side), (end + step, side)] if pad and end < last else [*spans, (end, length - end)]


def scale_of(head_side: int, side: int) -> Fraction:
    """A head's pixels for each of the input's. A side that was halved and rounded counts as halved."""
    for stride in (2**halvings for halvings in range(side.bit_length())):
        if fits(head_side, side, Fraction(1, stride)):
            return Fraction(1, stride)
    return Fraction(head_side, side)


def fits(head_side: int, side: int, scale: Fraction) -> bool:
    return math.floor(side * scale) <= head_side <= math.ceil(side * scale)


def common_steps(scales: Sequence[Sequence[Fraction]]) -> Sides:
    """On each axis, the shortest shift that moves all these heads by whole pixels."""
    return tuple(math.lcm(*(scale.denominator for scale in axis)) for axis in zip(*scales, strict=True))
