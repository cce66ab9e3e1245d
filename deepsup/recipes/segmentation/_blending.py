"""One output of a network, put together from its windows."""

import math
import warnings
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from deepsup import SupervisionWarning
from deepsup.recipes.segmentation._outputs import Address, Undefined, name_of
from deepsup.recipes.segmentation._tiling import Sides, Window, box_of, fits, scale_of

# MONAI's Gaussian: its deviation as a share of the side, and its least weight.
_DEVIATION, _LEAST_WEIGHT = 1 / 8, 1e-3
_BANDS = 16


def collector_for(
    path: Address, value: Any, count: int, images: Tensor, window: Sides, batch_axis: int
) -> "Blend | Shared":
    """What will put ``value``, an output for ``count`` windows, together."""
    axes = _spatial_axes(value, window)
    if not axes or value.shape[batch_axis] != count:
        return Shared(path, value, count, len(images))
    if not value.is_floating_point():
        return Shared(path, value, count, len(images), f"a map of {value.dtype} can't be blended")
    return Blend(path, value, (batch_axis, *axes), images, window)


def _spatial_axes(value: Any, window: Sides) -> Sides:
    """Those of a map ``(B, C, *S)``, of a stack of maps, or of a full-size ``(B, *S)``. Anything else has none."""
    if not isinstance(value, Tensor) or not value.numel():
        return ()
    dims, extra = len(window), value.ndim - len(window)
    is_full = value.shape[-dims:] == window
    if extra == 3 and not is_full and value.shape[2:-1] == window:
        return tuple(range(2, 2 + dims))
    return tuple(range(extra, value.ndim)) if extra in (2, 3) or (extra > 0 and is_full) else ()


class Blend:
    """A map at its own resolution: Σ wᵢ xᵢ / Σ wᵢ over the windows i, with Gaussian weights, in float32 or better.

    Attributes:
        scales: Its pixels for each of the input's, on each axis; 1 where one window spans the axis.
        windows: Those that it is made of. Any other is passed over.
    """

    def __init__(self, path: Address, first: Tensor, axes: Sides, images: Tensor, window: Sides) -> None:
        self._path, self._images, self._size = path, images, tuple(images.shape[2:])
        self._axes = axes, (0, *range(first.ndim - len(window), first.ndim))
        self._first = first.movedim(*self._axes).shape[1:]
        self._sides = tuple(self._first[-len(window) :])
        self._slides = [side < length for side, length in zip(window, self._size, strict=True)]
        self.scales = [
            scale_of(own, side) if slides else Fraction(1)
            for own, side, slides in zip(self._sides, window, self._slides, strict=True)
        ]
        self.windows: set[Window] = set()
        self._sum: Tensor | None = None
        self._weights: dict[Sides, Tensor] = {}
        self._placed: dict[tuple[Sides, Sides], Tensor] = {}
        self._is_uneven = False
        axes_of = zip(self._sides, window, self.scales, self._slides, strict=True)
        has_two_strides = any(
            slides and side % own == 0 and side * scale != own for own, side, scale, slides in axes_of
        )
        if math.prod(self._sides) == 1 or has_two_strides or any(min(s.as_integer_ratio()) > 1 for s in self.scales):
            warnings.warn(
                f"The network's {name_of(path)} has the size {self._sides} in a window of {window}, which shows no "
                "stride for certain, so its pixels may be misplaced. If it is pooled, or cropped by valid "
                "convolutions, set module.window=null; else give module.window a larger multiple of its stride.",
                SupervisionWarning,
                stacklevel=1,
            )

    def accepts(self, value: Any, windows: Sequence[Window]) -> bool:
        """Whether ``value`` has the shape that this map should have for these windows."""
        if not isinstance(value, Tensor) or value.ndim != len(self._first) + 1:
            return False
        shape, dims = value.movedim(*self._axes).shape, len(self._size)
        axes = zip(shape[-dims:], windows[0].sides, self.scales, self._sides, self._slides, strict=True)
        return shape[:-dims] == (len(windows), *self._first[:-dims]) and all(
            fits(found, side, scale) if slides else found == first for found, side, scale, first, slides in axes
        )

    def add(self, value: Any, windows: Sequence[Window]) -> None:
        if self.windows.isdisjoint(windows):
            return
        if not self.accepts(value, windows):
            self._is_uneven = True
            return
        pieces = value.movedim(*self._axes)
        total = self._total(pieces)
        for window, piece in zip(windows, pieces, strict=True):
            if window in self.windows:
                start, stop = self._place(window, piece.shape[-len(self._size) :])
                origin, sides = (0,) * len(start), tuple(high - low for low, high in zip(start, stop, strict=True))
                weight = box_of(self._weight(tuple(piece.shape[-len(start) :]), total), origin, sides)
                box_of(total[window.sample], start, sides).addcmul_(box_of(piece, origin, sides), weight)
                self._placed[start, stop] = weight

    def result(self) -> Tensor:
        if self._sum is None or self._is_uneven:
            shape = (len(self._images), *self._first)
            like = self._images.new_empty((), dtype=torch.float32).expand(shape).movedim(*self._axes[::-1])
            return Undefined.like(like, self._path, "its shape changes from window to window")
        # A network that rounds its sides down leaves the last pixel of an odd side out.
        size = tuple(max(stops) for stops in zip(*(stop for _, stop in self._placed), strict=True))
        blended = box_of(self._sum, (0,) * len(size), size)
        total = blended.as_subclass(Tensor)
        # Band by band, since with two classes the weights of the whole would take half as much as the logits.
        rows = math.ceil(size[0] / _BANDS)
        for top in range(0, size[0], rows):
            band = total.narrow(-len(size), top, min(rows, size[0] - top))
            weights = band.new_zeros(band.shape[-len(size) :])
            for (start, stop), weight in self._placed.items():
                low, high = max(start[0], top), min(stop[0], top + rows)
                if low < high:
                    place = (slice(low - top, high - top), *map(slice, start[1:], stop[1:]))
                    weights[place].add_(weight[low - start[0] : high - start[0]])
            band.div_(weights)
        return blended.movedim(*self._axes[::-1])

    def _place(self, window: Window, sides: Sequence[int]) -> tuple[Sides, Sides]:
        """Where a piece goes, without a last pixel that the window covers only in part, or that is padding."""
        starts, stops = [], []
        for axis, (start, side, length) in enumerate(zip(window.start, window.sides, self._size, strict=True)):
            scale = self.scales[axis]
            end = math.floor((start + side) * scale) if start + side < length else math.ceil(length * scale)
            starts.append(int(start * scale))
            stops.append(min(starts[-1] + sides[axis], end) if self._slides[axis] else sides[axis])
        return tuple(starts), tuple(stops)

    def _total(self, pieces: Tensor) -> Tensor:
        if self._sum is None:
            axes = zip(self._size, self.scales, self._sides, self._slides, strict=True)
            size = [math.ceil(length * scale) if slides else own for length, scale, own, slides in axes]
            shape = (len(self._images), *self._first[: -len(size)], *size)
            dtype = torch.promote_types(pieces.dtype, torch.float32)
            # Made from the images, so that MONAI's MetaTensor hands its affine on.
            self._sum = self._images.new_zeros(shape, dtype=dtype, device=pieces.device)
        return self._sum.as_subclass(Tensor)

    def _weight(self, sides: Sides, like: Tensor) -> Tensor:
        if sides not in self._weights:
            weight = like.new_ones(())
            for side in sides:
                offsets = torch.arange(side, dtype=like.dtype, device=like.device) - (side - 1) / 2
                weight = weight[..., None] * torch.exp(-0.5 * (offsets / (_DEVIATION * side)) ** 2)
            self._weights[sides] = weight.clamp_(min=_LEAST_WEIGHT)
        return self._weights[sides]


class Shared:
    """What is no map, such as class logits or ``None``. It has a value only if all windows of a sample agree on it."""

    def __init__(self, path: Address, first: Any, count: int, samples: int, fault: str | None = None) -> None:
        self._path, self._first, self._samples, self._fault = path, first, samples, fault
        self._by_sample = isinstance(first, Tensor) and first.shape[:1] == (count,)
        self._values: dict[int, Tensor] = {}
        self._differs: Tensor | bool = False  # stays on the device until the last window is done

    def add(self, value: Any, windows: Sequence[Window]) -> None:
        if not isinstance(self._first, Tensor):
            is_plain = isinstance(value, str | int | float) and type(value) is type(self._first)
            self._differs |= not (value is self._first or (is_plain and value == self._first))
            return
        shape = (len(windows), *self._first.shape[1:]) if self._by_sample else self._first.shape
        if not isinstance(value, Tensor) or value.shape != shape:
            self._differs = True
            return
        rows = zip((window.sample for window in windows), value, strict=True) if self._by_sample else [(0, value)]
        for sample, row in rows:
            self._differs = (self._values.setdefault(sample, row) != row).any() | self._differs

    def result(self) -> Any:
        if not isinstance(self._first, Tensor):
            return None if self._differs else self._first
        if self._fault is None and not self._differs:
            return torch.stack([self._values[i] for i in range(self._samples)]) if self._by_sample else self._first
        like = self._first[:1].expand(self._samples, *self._first.shape[1:]) if self._by_sample else self._first
        reason = "it is no map (B, C, *S), and differs from window to window"
        return Undefined.like(like, self._path, self._fault or reason)
