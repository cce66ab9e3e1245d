"""Targets at the size of a head."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._errors import SupervisionError, describe, listing

Size = tuple[int, ...]

Mode = str | Callable[..., Tensor]

POOLING = ("area", "max", "linear")
MODES = ("nearest", *POOLING, "crop")
_TERM_MODES = ("auto", *MODES, "output", "given", "none")


def rescale(target: Tensor, size: Sequence[int], mode: str = "nearest", ignore_index: int | None = None) -> Tensor:
    """Resize the last ``len(size)`` axes (1 to 3) of ``target``, each by its own ratio.

    Args:
        target: ``(..., *S)``, of any dtype. It is never changed; at its own size it may be returned as it is.
        size: The new ``S``.
        mode: ``"nearest"``, the centred sample, and ``"max"``, the window's maximum, keep the dtype.
            ``"area"``, the window's mean, and ``"linear"`` turn integers and booleans into float32.
            ``"crop"`` takes the centre, for valid convolutions; an odd margin leaves more at the end.
        ignore_index: Pixels of this value don't count. A window of nothing else keeps the value.

    >>> rescale(torch.arange(9), (3,))
    tensor([1, 4, 7])
    >>> rescale(torch.tensor([0, 1, 2, 2, 0, 2]), (3,), "max", ignore_index=2)
    tensor([1, 2, 0])
    """
    if mode not in MODES:
        raise SupervisionError(f"Unknown rescale mode {mode!r}. Use one of {listing(MODES)}.")
    if not isinstance(target, Tensor):
        raise SupervisionError(f"rescale needs a tensor, but got {describe(target)}.")
    if not isinstance(size, Sequence) or not 1 <= len(size) <= min(3, target.ndim) or min(size) < 1:
        raise SupervisionError(
            f"Can't rescale a target of shape {describe(target)} to {size!r}. Give a tuple of one to three "
            "positive lengths, for as many of its last axes."
        )
    if 0 in target.shape[-len(size) :]:
        raise SupervisionError(f"Can't rescale the empty target {describe(target)}. Check how it was cropped.")
    return resize(target, tuple(size), mode, ignore_index)


def checked_mode(mode: Any) -> Mode:
    """A term's ``rescale``, or a loss's."""
    if not callable(mode) and mode not in _TERM_MODES:
        raise SupervisionError(
            f"Unknown rescale mode {mode!r}. Use one of {listing(_TERM_MODES)}, or a callable (target, size)."
        )
    return mode  # type: ignore[no-any-return]


def resize(
    target: Tensor,
    size: Size,
    mode: str,
    ignore_index: int | None,
    counted: Tensor | None = None,
    *,
    align_corners: bool = False,
) -> Tensor:
    """:func:`rescale` on checked arguments. Pixels where the boolean ``counted`` is false are ignored too."""
    if mode in ("area", "linear") and not target.is_floating_point():
        target = target.float()
    if target.shape[-len(size) :] == size:
        return target
    if mode == "crop":
        return _crop(target, size)
    if target.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch can store these, and little else
        return resize(target.long(), size, mode, ignore_index, counted).to(target.dtype)
    if mode == "nearest":
        return _nearest(target, size)

    fill, is_masked = 0, counted is not None
    if ignore_index is not None and can_hold(target.dtype, ignore_index):
        fill, labelled = ignore_index, target != ignore_index
        counted = labelled if counted is None else counted & labelled
    if mode == "max":
        if counted is None:
            return _max(target, size)
        peaks = _max(target.masked_fill(~counted, _lowest(target.dtype)), size)
        return peaks.masked_fill(~_max(counted, size), fill)

    blend = _area if mode == "area" else partial(_linear, align_corners=align_corners)
    values = target.to(torch.promote_types(target.dtype, torch.float32))
    if counted is None:
        return blend(values, size).to(target.dtype)
    values, counted = values.masked_fill(~counted, 0), counted.to(values.dtype)
    share, otherwise = blend(counted, size), values.new_full((), fill)
    if mode == "linear" and is_masked:  # the resized mask counts a window that has any counted pixel, however far out
        window = _area(counted, size)
        otherwise = torch.where(window == 0, otherwise, _area(values, size) / window)
    return torch.where(share == 0, otherwise, blend(values, size) / share).to(target.dtype)


def _crop(values: Tensor, size: Size) -> Tensor:
    if any(new > old for new, old in zip(size, values.shape[-len(size) :], strict=True)):
        raise SupervisionError(f"'crop' can't cut {size} from the smaller target {describe(values)}. Use another mode.")
    for axis, new in enumerate(size, -len(size)):
        values = values.narrow(axis, (values.shape[axis] - new) // 2, new)
    return values.contiguous()


def can_hold(dtype: torch.dtype, value: int) -> bool:
    """Whether the dtype has this value: compared with uint8, -100 would wrap round to 156."""
    if dtype == torch.bool:
        return value in (0, 1)
    return dtype.is_floating_point or torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def _lowest(dtype: torch.dtype) -> float:
    if dtype == torch.bool:
        return False
    return -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def _every(values: Tensor, axis: int, start: int, stride: int) -> Tensor:
    index = [slice(None)] * values.ndim
    index[axis] = slice(start, None, stride)
    return values[tuple(index)]


def _nearest(values: Tensor, size: Size) -> Tensor:
    strides: list[Any] = [...]
    for axis, new in enumerate(size, -len(size)):
        old = values.shape[axis]
        if old % new:  # torch picks the positions, so that ties round as in its nearest-exact; the values stay exact
            positions = torch.arange(old, dtype=torch.float32, device=values.device)[None, None]
            values = values.index_select(axis, F.interpolate(positions, new, mode="nearest-exact")[0, 0].long())
        strides.append(slice(None) if old % new else slice(old // new // 2, None, old // new))
    return values[tuple(strides)].contiguous()


def _fold(values: Tensor, axis: int, ratio: int, merge: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Merge each run of ``ratio`` neighbours. Whole slices at a time are far quicker than tiny reductions."""
    if ratio % 2 == 0 and ratio > 2:
        return _fold(_fold(values, axis, 2, merge), axis, ratio // 2, merge)
    merged = _every(values, axis, 0, ratio)
    for start in range(1, ratio):
        merged = merge(merged, _every(values, axis, start, ratio))
    return merged


def _max(values: Tensor, size: Size) -> Tensor:
    for axis, new in enumerate(size, -len(size)):
        old = values.shape[axis]
        if old % new == 0:
            values = _fold(values, axis, old // new, torch.maximum)
            continue
        values = _windows(values, axis, new)[0].amax(axis)
    return values


def _windows(values: Tensor, axis: int, new: int) -> tuple[Tensor, Tensor]:
    """Adaptive pooling's windows, on the axes ``(axis - 1, axis)``, and which of their places are no padding.

    Each is padded to the widest by repeating its last position.
    """
    old = values.shape[axis]
    edges = torch.arange(new + 1, device=values.device) * old
    first, last = edges[:-1, None] // new, (edges[1:, None] - 1) // new
    positions = first + torch.arange(old // new + 2, device=values.device)
    windows = values.index_select(axis, torch.minimum(positions, last).flatten()).unflatten(axis, positions.shape)
    return windows, (positions <= last).view(*positions.shape, *[1] * (-1 - axis))


def _area(values: Tensor, size: Size) -> Tensor:
    old = values.shape[-len(size) :]
    if any(length % new for length, new in zip(old, size, strict=True)):
        # MPS pools neither volumes nor sizes that don't divide.
        return _area_by_axis(values, size) if values.is_mps else _interpolate(values, size, "area")
    for axis, new in enumerate(size, -len(size)):
        values = _fold(values, axis, old[axis] // new, torch.add)
    return values / (old.numel() // torch.Size(size).numel())


def _area_by_axis(values: Tensor, size: Size) -> Tensor:
    for axis, new in enumerate(size, -len(size)):
        windows, inside = _windows(values, axis, new)
        values = torch.where(inside, windows, 0).sum(axis) / inside.sum(axis)
    return values


def _linear(values: Tensor, size: Size, align_corners: bool) -> Tensor:
    return _interpolate(values, size, ("linear", "bilinear", "trilinear")[len(size) - 1], align_corners)


def _interpolate(values: Tensor, size: Size, mode: str, align_corners: bool | None = None) -> Tensor:
    if values.ndim == len(size) + 2:
        resized: Tensor = F.interpolate(values, size, mode=mode, align_corners=align_corners)
        return resized
    leading, spatial = values.shape[: -len(size)], values.shape[-len(size) :]
    flat = values.reshape(leading.numel(), 1, *spatial)
    return _interpolate(flat, size, mode, align_corners).reshape(*leading, *size)
