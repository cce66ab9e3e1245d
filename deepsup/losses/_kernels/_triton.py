"""The Triton kernels: one for a loss's sums, one for the head's gradient. ``_launch.py`` launches them.

A program holds all channels of a block of cells, ``(channels, cells)``, in float32. A cell of an enlarged head is the
box between 2, 4 or 8 of its pixels, the corners: they are read once, and serve all the enlarged pixels inside. At the
head's own size, a cell is one pixel and its only corner. A cell's enlarged pixels are numbered by their place in it,
and a task is a block of cells with a run of places. Nothing is kept between the two kernels, and the maths is that of
the torch kernels.

``small`` and ``large`` are the head's size and the target's, both empty if they are the same.
"""

import triton
import triton.language as tl

from .._values import ROUNDING

TASK_PLACES = tl.constexpr(64)  # of a cell, in one task: the few cells of a tiny head must still fill a GPU
_ROUNDING = tl.constexpr(ROUNDING)
_LOWEST = tl.constexpr(-3e38)
_BAD_TARGET = tl.constexpr(
    "deepsup: the target holds a bad value. Labels are whole numbers below the head's number of channels, and "
    "probabilities lie in 0..1. Run this batch on the CPU to see the value."
)
# Triton would compile apart for sizes that are 1 or multiples of 16, and for tensors that start at such an address.
_VARYING = ["out", "programs", "tasks", "cells", "places", "head", "target", "weight", "on", "off"]


@triton.jit
def _decoded(numbers):
    """Undoes ``_launch._encoded``."""
    return [(number - 3) // 2 for number in numbers]


@triton.jit
def _address(tensor, strides, sample, channel, pixel):
    """Addresses in 64 bits, since a head may have more than 2³¹ elements."""
    by_sample, by_channel, by_pixel = _decoded(strides)
    first = tensor + sample.to(tl.int64) * by_sample
    return first + channel.to(tl.int64)[:, None] * by_channel + pixel.to(tl.int64)[None, :] * by_pixel


@triton.jit
def _read(view, sample, channel, pixel, classes, inside, EACH_CHANNEL: tl.constexpr):
    """``(channels, pixels)`` values, or ``(1, pixels)``, of a view ``(tensor, strides)``; 0 outside."""
    if EACH_CHANNEL:
        values = tl.load(_address(*view, sample, channel, pixel), (channel < classes)[:, None] & inside[None, :], 0)
    else:
        values = tl.load(_address(*view, sample, tl.arange(0, 1), pixel), inside[None, :], 0)
    return values.to(tl.float32)


@triton.jit
def _factors(tensor, strides, sample, channel, classes):
    """``(channels, 1)``, or 1 without a tensor."""
    if tensor is None:
        factors = 1.0
    else:
        factors = tl.load(_address(tensor, strides, sample, channel, tl.arange(0, 1)), (channel < classes)[:, None], 0)
    return factors


@triton.jit
def _unpadded(values, channel, classes):
    """0 beyond the classes. Triton's blocks have 2ⁿ channels, but the compiler drops all work that only leads here."""
    return tl.where((channel < classes)[:, None], values, 0.0)


@triton.jit
def _first_inside(cell, old, new):
    """Along one axis, cell k lies between the old positions k − 1 and k. This is its first new position."""
    return tl.minimum(tl.maximum((2 * cell - 1) * new + old - 1, 0) // (2 * old), new)


@triton.jit
def _cells(task, cells, places, small, large, BLOCK: tl.constexpr):
    """A task's cells: their corners, their spans of new positions, which of them exist, and the places to visit.

    A span is an axis's first position, its end, and the higher corner's share of the first. The last axis comes first.
    """
    if len(small) == 0:
        cell = task * BLOCK + tl.arange(0, BLOCK)
        corners, spans, exists, start, stop = (cell,), (), cell < cells, 0, 1
    else:
        blocks = tl.cdiv(cells, BLOCK)
        cell, start = task % blocks * BLOCK + tl.arange(0, BLOCK), task // blocks * TASK_PLACES
        stop = tl.minimum(start + TASK_PLACES, places)
        corners, spans, exists, stride = (0,), (), cell < cells, 1
        for axis in tl.static_range(len(small) - 1, -1, -1):  # each doubles the corners
            old, new = small[axis], large[axis]
            k, cell = cell % (old + 1), cell // (old + 1)
            low, high = tl.maximum(k - 1, 0) * stride, tl.minimum(k, old - 1) * stride
            first, end = _first_inside(k, old, new), _first_inside(k + 1, old, new)
            fraction = ((2 * first + 1) * old - (2 * k - 1) * new) / (2 * new)
            corners = [corner + low for corner in corners] + [corner + high for corner in corners]
            spans += ((first, end, fraction),)
            exists, stride = exists & (first < end), stride * old
    return corners, spans, exists, start, stop


@triton.jit
def _pixels(place, corners, spans, inside, small, large):
    """Each cell's pixel at this place: its index, whether the cell has one there, and the share of each corner."""
    pixel, stride, shares = corners[0] if len(small) == 0 else 0, 1, (1.0,)
    for axis in tl.static_range(len(small) - 1, -1, -1):
        first, end, fraction = spans[len(small) - 1 - axis]
        reach = tl.cdiv(large[axis], small[axis])
        step, place = place % reach, place // reach
        fraction = (fraction + step * (small[axis] / large[axis]))[None, :]
        shares = [share * (1 - fraction) for share in shares] + [share * fraction for share in shares]
        pixel, inside, stride = pixel + (first + step) * stride, inside & (first + step < end), stride * large[axis]
    return pixel, inside, shares


@triton.jit
def _blend(values, shares):
    blended = shares[0] * values[0]
    for corner in tl.static_range(1, len(values)):
        blended += shares[corner] * values[corner]
    return blended


@triton.jit
def _spread(totals, shares, slope):
    """The gradient of ``_blend``, added to each corner's total."""
    added = ()
    for corner in tl.static_range(len(totals)):
        added += (totals[corner] + shares[corner] * slope,)
    return added


@triton.jit
def _target(
    target, weight, sample, channel, pixel, classes, inside,
    LABELS: tl.constexpr, WEIGHS_CHANNELS: tl.constexpr, IGNORED: tl.constexpr,
):  # fmt: skip
    """t and w, both 0 wherever nothing counts, and where a value that counts is no label or probability."""
    value = _read(target, sample, channel, pixel, classes, inside, not LABELS)
    counts = (channel < classes)[:, None] & inside[None, :]
    if IGNORED is not None:
        counts &= value != IGNORED
    w = counts.to(tl.float32)
    if weight[0] is not None:
        w *= _read(weight, sample, channel, pixel, classes, inside, WEIGHS_CHANNELS)
    if LABELS:
        t, is_good = (value == channel[:, None]).to(tl.float32), (value >= 0) & (value < classes)
        is_good &= value == tl.floor(value)
    else:
        t, is_good = value, (value >= -_ROUNDING) & (value <= 1 + _ROUNDING)
    return tl.where(w != 0, t, 0.0), w, (w != 0) & ~is_good


@triton.jit
def _pixel_losses(x, t, w, on, off, smoothing, channel, classes, KIND: tl.constexpr):
    """p, each element's loss, and that loss's slope: for a softmax, before the sum over classes is taken off."""
    if KIND == "softmax":
        x = tl.where((channel < classes)[:, None], x, float("-inf"))
        x -= tl.max(x, 0)[None, :]
        e = _unpadded(tl.exp(x), channel, classes)
        total = tl.sum(e, 0)[None, :]
        p, h = e * (1 / total), w * on * (t * (1 - smoothing) + smoothing / classes)
        losses, slopes = h * (tl.log(total) - tl.maximum(x, _LOWEST)), -h
    elif KIND == "sigmoid":
        e = tl.exp(-tl.abs(x))
        p, positive, negative = tl.where(x < 0, e, 1.0) / (1 + e), w * on * t, w * off * (1 - t)
        losses = tl.where(x < 0, -positive, negative) * x + (positive + negative) * tl.log(1 + e)
        slopes = (positive + negative) * p - positive
    else:
        p, losses, slopes = x, w * (x - t) * (x - t), 2 * w * (x - t)
    return p, losses, slopes


@triton.jit(do_not_specialize=_VARYING)
def sums(
    out, programs, tasks, cells, places, small, large, head, target, weight, on, off, strides, smoothing,
    KIND: tl.constexpr, DICE: tl.constexpr, LABELS: tl.constexpr, WEIGHS_CHANNELS: tl.constexpr,
    IGNORED: tl.constexpr, CLASSES: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each of a sample's programs sums every so-manieth task into its row of ``out``, without atomics."""
    sample, channel = tl.program_id(0) // programs, tl.arange(0, CHANNELS)
    small, large = _decoded(small), _decoded(large)
    head, target, weight = (head, strides[0]), (target, strides[1]), (weight, strides[2])
    on, off = _factors(on, strides[3], sample, channel, CLASSES), _factors(off, strides[4], sample, channel, CLASSES)
    zeros = tl.zeros((CHANNELS, BLOCK), tl.float32)
    overlap, predicted, volume, total, count, any_bad = zeros, zeros, zeros, zeros, zeros, zeros != 0
    for task in range(tl.program_id(0) % programs, tasks, programs):
        corners, spans, exists, start, stop = _cells(task, cells, places, small, large, BLOCK)
        values = [_read(head, sample, channel, corner, CLASSES, exists, True) for corner in corners]
        for place in range(start, stop):
            pixel, inside, shares = _pixels(place, corners, spans, exists, small, large)
            t, w, bad = _target(
                target, weight, sample, channel, pixel, CLASSES, inside, LABELS, WEIGHS_CHANNELS, IGNORED
            )
            p, losses, _ = _pixel_losses(_blend(values, shares), t, w, on, off, smoothing, channel, CLASSES, KIND)
            overlap, predicted, volume = overlap + w * t * p, predicted + w * p, volume + w * t
            total, count, any_bad = total + losses, count + w, any_bad | bad
    if KIND != "squared":
        tl.device_assert(tl.max(any_bad.to(tl.int32)) == 0, _BAD_TARGET)
    if LABELS:
        count = volume * on
    elif KIND == "softmax":
        count /= CLASSES
    total, count = tl.sum(_unpadded(total, channel, CLASSES)), tl.sum(_unpadded(count, channel, CLASSES))
    if DICE:
        row = out + tl.program_id(0).to(tl.int64) * (3 * CLASSES + 2)
        tl.store(row + channel, tl.sum(_unpadded(overlap, channel, CLASSES), 1), channel < CLASSES)
        tl.store(row + CLASSES + channel, tl.sum(_unpadded(predicted, channel, CLASSES), 1), channel < CLASSES)
        tl.store(row + 2 * CLASSES, total)
        tl.store(row + 2 * CLASSES + 1 + channel, tl.sum(_unpadded(volume, channel, CLASSES), 1), channel < CLASSES)
        tl.store(row + 3 * CLASSES + 1, count)
    else:
        row = out + tl.program_id(0).to(tl.int64) * 2
        tl.store(row, total)
        tl.store(row + 1, count)


@triton.jit(do_not_specialize=[*_VARYING, "slopes"])
def gradient(
    out, out_strides, slopes,
    programs, tasks, cells, places, small, large, head, target, weight, on, off, strides, smoothing,
    KIND: tl.constexpr, DICE: tl.constexpr, LABELS: tl.constexpr, WEIGHS_CHANNELS: tl.constexpr,
    IGNORED: tl.constexpr, CLASSES: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Neighbouring cells of an enlarged head share corners, so they add to ``out`` with atomics, once for each task."""
    sample, channel = tl.program_id(0) // programs, tl.arange(0, CHANNELS)
    small, large = _decoded(small), _decoded(large)
    head, target, weight = (head, strides[0]), (target, strides[1]), (weight, strides[2])
    on, off = _factors(on, strides[3], sample, channel, CLASSES), _factors(off, strides[4], sample, channel, CLASSES)
    if DICE:
        row = slopes + sample.to(tl.int64) * (2 * CLASSES + 1)
        a = tl.load(row + channel, channel < CLASSES, 0)[:, None]
        b = tl.load(row + CLASSES + channel, channel < CLASSES, 0)[:, None]
        c = tl.load(row + 2 * CLASSES)
    else:
        c = tl.load(slopes + sample)
    for task in range(tl.program_id(0) % programs, tasks, programs):
        corners, spans, exists, start, stop = _cells(task, cells, places, small, large, BLOCK)
        values = [_read(head, sample, channel, corner, CLASSES, exists, True) for corner in corners]
        totals = [tl.zeros_like(value) for value in values]
        for place in range(start, stop):
            pixel, inside, shares = _pixels(place, corners, spans, exists, small, large)
            t, w, _bad = _target(
                target, weight, sample, channel, pixel, CLASSES, inside, LABELS, WEIGHS_CHANNELS, IGNORED
            )
            p, _, slope = _pixel_losses(_blend(values, shares), t, w, on, off, smoothing, channel, CLASSES, KIND)
            slope *= c
            if DICE:
                slope += w * (a * t + b) * (p if KIND == "softmax" else p * (1 - p))
            if KIND == "softmax":
                slope -= p * tl.sum(_unpadded(slope, channel, CLASSES), 0)[None, :]
            totals = _spread(totals, shares, slope)
        mask = (channel < CLASSES)[:, None] & exists[None, :]
        for corner in tl.static_range(len(corners)):
            address = _address(out, out_strides, sample, channel, corners[corner])
            if len(small) == 0:
                tl.store(address, totals[corner], mask)
            else:
                tl.atomic_add(address, totals[corner], mask, sem="relaxed")
