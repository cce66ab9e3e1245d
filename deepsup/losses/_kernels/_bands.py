"""Enlarge a head a band of rows at a time, and send each band's gradient back to the rows that it came from.

The values are those of ``F.interpolate`` in its linear modes, without ``align_corners``. Matrix products would do
the same in fewer calls, but TF32 would round them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...supervision._rescale import Size
from .._targets import sum_dtype
from ._tiles import Tile

# Elements, on a CPU for each thread. Rows that two bands share are enlarged for both, so thinner bands are slower.
_CPU_BAND, _DEVICE_BAND = 2**20, 2**23
_MANY_CHANNELS = 32  # from here on a CPU is quicker with the channels last, where it copies whole pixels


class _Axis(NamedTuple):
    """For each new position along one axis: the two old ones that it blends, and the second one's share."""

    axis: int
    old: int
    low: Tensor
    high: Tensor
    fraction: Tensor

    @classmethod
    def of(cls, head: Tensor, axis: int, new: int) -> "_Axis":
        old = head.shape[axis]
        position = torch.arange(old - new, (2 * new + 1) * old - new, 2 * old, device=head.device).clamp_min_(0)
        low, fraction = position // (2 * new), (position % (2 * new)).to(sum_dtype(head)) / (2 * new)
        return cls(axis, old, low, (low + 1).clamp_max_(old - 1), fraction.view(-1, *[1] * (head.ndim - axis - 1)))

    def between(self, start: int, stop: int) -> tuple[slice, "_Axis"]:
        """The old positions that these new ones need, and the axis from those to these."""
        new = len(self.low)
        first, last = (max((2 * index + 1) * self.old - new, 0) // (2 * new) for index in (start, stop - 1))
        end = min(last + 2, self.old)
        low, high = self.low[start:stop] - first, self.high[start:stop] - first
        return slice(first, end), _Axis(self.axis, end - first, low, high, self.fraction[start:stop])

    def enlarge(self, values: Tensor) -> Tensor:
        return self._take(values, self.low).lerp_(self._take(values, self.high), self.fraction)

    def send_back(self, gradient: Tensor) -> Tensor:
        """The gradient before :meth:`enlarge`. It overwrites the one that it is given."""
        total = gradient.new_zeros(*gradient.shape[: self.axis], self.old, *gradient.shape[self.axis + 1 :])
        upper = gradient * self.fraction
        self._add(total, self.high, upper)
        self._add(total, self.low, gradient.sub_(upper))
        return total

    def _take(self, values: Tensor, index: Tensor) -> Tensor:
        if self.axis < values.ndim - 1:
            return values.index_select(self.axis, index)
        return values.gather(-1, index.expand(*values.shape[:-1], -1))  # there, index_select takes 16 times as long

    def _add(self, total: Tensor, index: Tensor, values: Tensor) -> None:
        if self.axis < values.ndim - 1:
            total.index_add_(self.axis, index, values)
        else:
            total.scatter_add_(-1, index.expand_as(values), values)


class Band(NamedTuple):
    """Some samples and rows of an enlarged head."""

    tile: Tile  # its place among the enlarged pixels
    source: tuple[slice, slice, slice]  # its place in the head
    axes: list[_Axis]  # the innermost first, while there are few rows
    channel_axis: int  # while it is enlarged

    def enlarge(self, head: Tensor) -> Tensor:
        """``(b, C, rows, ...)``, in at least float32, and always a new tensor."""
        values = head[self.source].to(sum_dtype(head)).movedim(1, self.channel_axis).contiguous()
        for axis in self.axes:
            values = axis.enlarge(values)
        return values.movedim(self.channel_axis, 1)

    def send_back(self, gradient: Tensor, total: Tensor) -> None:
        """Add the band's gradient, which this overwrites, to the head's."""
        gradient = gradient.movedim(1, self.channel_axis)
        for axis in reversed(self.axes):
            gradient = axis.send_back(gradient)
        total[self.source].add_(gradient.movedim(self.channel_axis, 1))


def bands(head: Tensor, size: Size) -> Iterator[Band]:
    """Cover a ``(B, C, *S)`` head, enlarged to ``size``, with bands along its first spatial axis."""
    (batch, channels), (height, *rest) = head.shape[:2], size
    channel_axis, top = (-1, 1) if head.is_cpu and channels >= _MANY_CHANNELS else (1, 2)
    laid = head.movedim(1, channel_axis)
    rows = _Axis.of(laid, top, height)
    inner = [_Axis.of(laid, axis, new) for axis, new in enumerate(rest, top + 1) if new != laid.shape[axis]][::-1]
    row = math.prod(rest)
    fitting = max(1, (_CPU_BAND * torch.get_num_threads() if head.is_cpu else _DEVICE_BAND) // (channels * row))
    samples, step = max(1, fitting // height), math.ceil(height / math.ceil(height / fitting))
    for start in range(0, height, step):
        stop = min(start + step, height)
        source, axis = rows.between(start, stop)
        for first in range(0, max(batch, 1), samples):
            which = slice(first, first + samples)
            tile = Tile(which, slice(start * row, stop * row))
            yield Band(tile, (which, slice(None), source), [*inner, axis], channel_axis)
