"""Inference by sliding windows, on an input that is too large to take in one piece."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepsup import SupervisionError, rescale
from deepsup.recipes.segmentation._inference._outputs import (
    Address,
    Constant,
    Undefined,
    items_by_path,
    map_items,
    name_of,
)

Sides = tuple[int, ...]
Window = tuple[int, ...]  # the sample, and then the start on each axis

_WINDOWS_AT_ONCE = 4
# On a CPU, torch convolves a batch of one small volume by a route that is far slower and takes more memory.
_FEWEST_ON_CPU = 2
# The values that the default U-Net holds for each pixel of a pass. A lean pass keeps them fewer than the logits.
_ACTIVATIONS_PER_PIXEL = 112
# MONAI's Gaussian: its deviation as a share of the side, and its least weight.
_DEVIATION, _LEAST_WEIGHT = 1 / 8, 1e-3
_BANDS = 4


def needs_windows(inputs: Sequence[Any], window: Sequence[int]) -> bool:
    """Whether the input is larger than the window. Raises if windows can't cover it."""
    images = inputs[0]
    if not isinstance(images, Tensor) or images.ndim != len(window) + 2:
        found = f"the shape {tuple(images.shape)}" if isinstance(images, Tensor) else f"a {type(images).__name__}"
        raise SupervisionError(
            f"module.window={list(window)} slides over a tensor (B, C, *S) with {len(window)} spatial axes, but got "
            f"{found}. Correct module.spatial_dims and module.window, or set module.window=null."
        )
    is_larger = any(length > side for length, side in zip(images.shape[2:], window, strict=True))
    if is_larger and len(inputs) > 1:
        raise SupervisionError(
            f"module.window slides over one input, but the network is given {len(inputs)}. Join them as channels "
            "of one tensor, override infer, or set module.window=null."
        )
    return is_larger and len(images) > 0


def slide(network: Callable[[Tensor], Any], images: Tensor, window: Sequence[int], *, lean: bool = False) -> Any:
    """What ``network(images)`` returns, each map blended at its own size from windows that overlap by half.

    Full-size maps take MONAI's windows, the last of which ends with the input, and so may start between a coarse
    map's pixels. Coarse maps take those of the input padded to a multiple of all strides, and are cropped back to
    ``ceil(S / stride)``. A window that both need runs once.

    Args:
        images: ``(B, C, *S)``.
        lean: Take fewer windows at once where four would need more memory than the result.
    """
    size = tuple(images.shape[2:])
    sides = tuple(map(min, window, size))
    fewest = _FEWEST_ON_CPU if images.is_cpu else 1

    def run(group: Sequence[Window]) -> Any:
        return network(torch.cat([_cut(images, each, sides) for each in group]))

    windows = list(itertools.product(range(len(images)), *map(_starts, size, sides)))
    first = windows[: fewest if lean else _WINDOWS_AT_ONCE]
    outputs = run(first)
    stacks = _stacks_on_axis_0(run, first, outputs)
    layout = map_items(
        lambda path, value: _collector(path, value, len(first), images, sides, int(path in stacks)), outputs
    )
    collectors = items_by_path(layout)
    blends = [each for each in collectors.values() if isinstance(each, _Blend)]
    steps = [math.lcm(*(blend.strides[axis] for blend in blends)) for axis in range(len(size))]
    if any(step > side for step, side in zip(steps, sides, strict=True)):
        raise SupervisionError(
            f"The strides of the network's maps line up only every {steps} pixels, which is more than "
            f"module.window={list(window)}. Make the window a multiple of that, or set module.window=null."
        )
    for blend in blends:
        blend.place([*map(_starts, size, sides, steps if max(blend.strides) > 1 else blend.strides)])

    def add(group: Sequence[Window], values: dict[Address, Any]) -> None:
        if odd := values.keys() ^ collectors.keys():
            raise SupervisionError(
                f"The network's {min(map(name_of, odd))} is there in some windows only. Return the same outputs for "
                "every input, or set module.window=null."
            )
        for path, collector in collectors.items():
            if not isinstance(collector, Undefined):
                collector.add(values[path], group)

    add(first, items_by_path(outputs))
    del outputs
    affordable = sum(blend.total.numel() for blend in blends) // (_ACTIVATIONS_PER_PIXEL * math.prod(sides))
    at_once = min(max(affordable, fewest), _WINDOWS_AT_ONCE) if lean else _WINDOWS_AT_ONCE
    wanted = {each for blend in blends for each in blend.windows} or set(windows)
    for group in _groups(sorted(wanted.difference(first)), at_once):
        add(group, items_by_path(run(group)))
    return map_items(lambda _, each: each if isinstance(each, Undefined) else each.result(), layout)


def enlarged(head: Tensor, size: Sequence[int], window: Sequence[int] | None) -> Tensor:
    """A head at the input's size. Where windows slid, each of its pixels covers one stride, and the rest is cropped."""
    covered = list(size)
    for axis, side in enumerate(window or (), -len(size)):
        own, length = head.shape[axis], size[axis]
        if length > side:
            strides = (*_powers_of_two(side), *(stride for stride in range(3, side + 1) if side % stride == 0))
            covered[axis] = next((own * stride for stride in strides if math.ceil(length / stride) == own), length)
    return rescale(head, covered, "linear")[_corner(size)]


class _Blend:
    """A map at its own resolution: Σ wᵢ xᵢ / Σ wᵢ over the windows i, with Gaussian weights, in float32 or better.

    Args:
        first: The map of the first windows.
        axes: Its batch axis and its spatial axes.
        scales: Its pixels for each of the input's, on each axis.

    Attributes:
        strides: On each axis, its windows must start at multiples of this.
    """

    def __init__(
        self, path: Address, first: Tensor, axes: Sides, scales: Sequence[Fraction], images: Tensor, window: Sides
    ) -> None:
        self._path, self._axes = path, (axes, (0, *range(first.ndim - len(window), first.ndim)))
        first = first.movedim(*self._axes)
        self._shape, self._is_uneven = first.shape[1:], False
        self._size = [math.ceil(length * scale) for length, scale in zip(images.shape[2:], scales, strict=True)]
        dtype = torch.promote_types(first.dtype, torch.float32)
        shape = [len(images), *self._shape[: -len(window)], *self._size]
        # With the channels last where the network has them so: adding across layouts is up to five times as slow.
        innermost = 1 if first.stride(1) == 1 else -1
        shape.append(shape.pop(innermost))
        # Made from the images, so that MONAI's MetaTensor hands its affine on.
        self.total = images.new_zeros(shape, dtype=dtype, device=first.device).movedim(-1, innermost)
        # A last pixel that the window covers only in part is left to the next window.
        kept = [math.floor(side * scale) for side, scale in zip(window, scales, strict=True)]
        self._weight = _gaussian(self._shape[-len(window) :], dtype, first.device)[_corner(kept)]
        self._scales = scales
        self.strides = [
            scale.denominator if side < length else 1
            for scale, side, length in zip(scales, window, images.shape[2:], strict=True)
        ]

    def place(self, starts: Sequence[Sequence[int]]) -> None:
        """Choose the windows that make up this map, by their starts on each axis. ``add`` passes over any other."""
        self.windows = set(itertools.product(range(len(self.total)), *starts))
        self._spans = [
            {start: slice(int(start * scale), min(int(start * scale) + side, length)) for start in own}
            for own, scale, side, length in zip(starts, self._scales, self._weight.shape, self._size, strict=True)
        ]

    def add(self, value: Any, windows: Sequence[Window]) -> None:
        is_alike = isinstance(value, Tensor) and value.ndim == self.total.ndim
        if not is_alike or (pieces := value.movedim(*self._axes)).shape != (len(windows), *self._shape):
            self._is_uneven = True
            return
        total = self.total.as_subclass(Tensor)
        for window, piece in zip(windows, pieces, strict=True):
            if window in self.windows:
                box = [spans[start] for spans, start in zip(self._spans, window[1:], strict=True)]
                inside = _corner([span.stop - span.start for span in box])
                place: tuple[Any, ...] = (window[0], ..., *box)
                total[place].addcmul_(piece[inside], self._weight[inside])

    def result(self) -> Tensor:
        blended = self.total.movedim(*self._axes[::-1])
        if self._is_uneven:
            return Undefined.like(blended, self._path, "its shape changes from window to window")
        # Band by band, since the weights of the whole would take as much memory as a map of one channel.
        column, rows = self._summed_along(0, self._weight), math.ceil(self._size[0] / _BANDS)
        for top in range(0, len(column), rows):
            weights = column[top : top + rows]
            for axis in range(1, weights.ndim):
                weights = self._summed_along(axis, weights)
            self.total.as_subclass(Tensor).narrow(-weights.ndim, top, len(weights)).div_(weights)
        return blended

    def _summed_along(self, axis: int, weights: Tensor) -> Tensor:
        """The sum of ``weights`` over the places of the windows on one axis."""
        summed = weights.new_zeros((*weights.shape[:axis], self._size[axis], *weights.shape[axis + 1 :]))
        for span in self._spans[axis].values():
            length = span.stop - span.start
            summed.narrow(axis, span.start, length).add_(weights.narrow(axis, 0, length))
        return summed


def _collector(
    path: Address, value: Any, count: int, images: Tensor, window: Sides, batch_axis: int
) -> _Blend | Constant | Undefined:
    """What will put ``value``, an output for ``count`` windows, together, or a stand-in if nothing can."""
    axes = _spatial_axes(value, window)
    if not axes or value.shape[batch_axis] != count:
        return Constant(path, value, count, len(images))
    own = tuple(value.shape[axis] for axis in axes)
    scales = [*map(_scale, own, window, images.shape[2:])]
    if not value.is_floating_point():
        fault = f"a map of {value.dtype} can't be blended"
    elif not all(scales) or math.prod(own) == 1 < math.prod(window):
        fault = (
            f"its size {own} in a window of {window} shows no single stride, as if it were pooled or cropped. "
            "If it has a stride, make module.window a larger multiple of that"
        )
    else:
        return _Blend(path, value, (batch_axis, *axes), scales, images, window)
    # As large as the map would be, so that no coarser one is taken for the main head in its place.
    shape = [len(images) if axis == batch_axis else length for axis, length in enumerate(value.shape)]
    for axis, side, length in zip(axes, window, images.shape[2:], strict=True):
        shape[axis] = math.ceil(shape[axis] * length / side)
    return Undefined.like(value.new_empty(()).expand(shape), path, fault)


def _spatial_axes(value: Any, window: Sides) -> Sides:
    """The spatial axes of a map ``(B, C, *S)``, a stack of maps, or a full-size ``(B, *S)``; else none."""
    if not isinstance(value, Tensor) or not value.numel():
        return ()
    dims, extra = len(window), value.ndim - len(window)
    is_full = value.shape[-dims:] == window
    if extra == 3 and not is_full and value.shape[2:-1] == window:
        return tuple(range(2, 2 + dims))
    return tuple(range(extra, value.ndim)) if extra in (2, 3) or (extra > 0 and is_full) else ()


def _scale(own: int, side: int, length: int) -> Fraction:
    """A map's pixels for each of the input's, or 0 unless just one fits: an exact ratio, or halvings that round."""
    exact = Fraction(own, side)
    if side == length:  # one window spans the axis, so any size will do
        return exact
    scales = {Fraction(1, stride) for stride in _powers_of_two(side) if abs(side / stride - own) < 1}
    if 1 in exact.as_integer_ratio():
        scales.add(exact)
    return scales.pop() if len(scales) == 1 else Fraction(0)


def _powers_of_two(limit: int) -> list[int]:
    return [2**exponent for exponent in range(limit.bit_length())]


def _stacks_on_axis_0(run: Callable[[list[Window]], Any], group: list[Window], outputs: Any) -> set[Address]:
    """The stacks ``(heads, B, C, *S)``. Where heads and windows are as many, another number of windows tells."""
    count, ndim = len(group), len(group[0]) + 2
    lengths = {
        path: len(value)
        for path, value in items_by_path(outputs).items()
        if isinstance(value, Tensor) and value.ndim == ndim and value.shape[1] == count
    }
    if count not in lengths.values():
        return set(lengths)
    again = items_by_path(run(group * 2 if count == 1 else group[:1]))
    return {path for path, length in lengths.items() if len(again.get(path, ())) == length}


def _starts(length: int, side: int, step: int = 1) -> list[int]:
    """Where windows start that overlap by half, on an axis padded to a multiple of ``step``. With 1, as in MONAI."""
    last = (math.ceil(length / step) - side // step) * step
    return sorted({last, *(start - start % step for start in range(0, last, max(side // 2, 1)))})


def _groups(windows: list[Window], count: int) -> Iterator[list[Window]]:
    """Batches of about ``count`` windows, evened out so that none is left over alone."""
    parts = min(math.ceil(len(windows) / count), max(len(windows) // min(count, 2), 1))
    return (windows[i * len(windows) // parts : (i + 1) * len(windows) // parts] for i in range(parts))


def _cut(images: Tensor, window: Window, sides: Sides) -> Tensor:
    """A window of the input, padded with its edge. Padding here spares a copy of the whole input."""
    box = [slice(start, start + side) for start, side in zip(window[1:], sides, strict=True)]
    patch = images.as_subclass(Tensor)[(slice(window[0], window[0] + 1), slice(None), *box)]
    missing = [end for side, found in zip(sides[::-1], patch.shape[:1:-1], strict=True) for end in (0, side - found)]
    return F.pad(patch, missing, mode="replicate") if any(missing) else patch


def _corner(sides: Sequence[int]) -> tuple[Any, ...]:
    """The index of the first ``sides`` entries of the last axes."""
    return (..., *map(slice, sides))


def _gaussian(sides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    weight = torch.ones((), dtype=dtype, device=device)
    for side in sides:
        offsets = torch.arange(side, dtype=dtype, device=device) - (side - 1) / 2
        weight = weight[..., None] * torch.exp(-0.5 * (offsets / (_DEVIATION * side)) ** 2)
    return weight.clamp_(min=_LEAST_WEIGHT)
