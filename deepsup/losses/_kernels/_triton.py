"""The Triton kernels: one for a loss's sums, one for the head's gradient. ``_launch.py`` launches them.

A program holds all channels of a block of pixels, ``(channels, pixels)``, in float32. Nothing is kept between the
two kernels, and neither uses atomics, so a result is the same on every run. The maths is that of the torch kernels.

``head``, ``target`` and the like are views ``(pointer, sample stride, channel stride, pixel stride)``, or ``None``.
``small`` and ``large`` are the head's size and the target's, or ``None`` if they are the same.
"""

import triton
import triton.language as tl

from .._values import ROUNDING

_ROUNDING = tl.constexpr(ROUNDING)
_LOWEST = tl.constexpr(-3e38)
_BAD_TARGET = tl.constexpr(
    "deepsup: the target holds a bad value. Labels are whole numbers below the head's number of channels, and "
    "probabilities lie in 0..1. Run this batch on the CPU to see the value."
)


@triton.jit
def _address(view, sample, channel, pixel):
    """In 64 bits, since a head may have more than 2³¹ elements."""
    first = view[0] + sample.to(tl.int64) * view[1]
    return first + channel.to(tl.int64)[:, None] * view[2] + pixel.to(tl.int64)[None, :] * view[3]


@triton.jit
def _read(view, sample, channel, pixel, classes, inside, EACH_CHANNEL: tl.constexpr):
    """``(channels, pixels)`` values, or ``(1, pixels)``; 0 outside."""
    if EACH_CHANNEL:
        values = tl.load(_address(view, sample, channel, pixel), (channel < classes)[:, None] & inside[None, :], 0)
    else:
        values = tl.load(_address(view, sample, tl.arange(0, 1), pixel), inside[None, :], 0)
    return values.to(tl.float32)


@triton.jit
def _factors(view, sample, channel, classes):
    """``(channels, 1)``: 1 without a view, and 0 beyond the classes."""
    if view is None:
        factors = (channel < classes).to(tl.float32)[:, None]
    else:
        factors = tl.load(_address(view, sample, channel, tl.arange(0, 1)), (channel < classes)[:, None], 0)
    return factors


@triton.jit
def _blend(index, old, new):
    """Along one axis: the two old positions that a new one blends, and the second one's share."""
    position = tl.maximum((2 * index + 1) * old - new, 0)
    low = position // (2 * new)
    return low, tl.minimum(low + 1, old - 1), (position - low * (2 * new)).to(tl.float32) / (2 * new)


@triton.jit
def _logits(head, small, large, sample, channel, pixel, classes, inside):
    if small is None:
        logits = _read(head, sample, channel, pixel, classes, inside, True)
    else:
        rest, step, sources, shares = pixel, 1, (0,), (1.0,)
        for axis in tl.static_range(len(small) - 1, -1, -1):  # each doubles the corners
            low, high, fraction = _blend(rest % large[axis], small[axis], large[axis])
            sources = [source + low * step for source in sources] + [source + high * step for source in sources]
            shares = [share * (1 - fraction) for share in shares] + [share * fraction for share in shares]
            rest, step = rest // large[axis], step * small[axis]
        logits = tl.zeros((channel.shape[0], pixel.shape[0]), tl.float32)
        for corner in tl.static_range(len(sources)):
            logits += shares[corner][None, :] * _read(head, sample, channel, sources[corner], classes, inside, True)
    return logits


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
    if weight is not None:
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
        e = tl.exp(x)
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


@triton.jit(do_not_specialize=["programs"])
def sums(
    out, programs, head, target, weight, on, off, small, large, classes, pixels, smoothing,
    KIND: tl.constexpr, DICE: tl.constexpr, LABELS: tl.constexpr, WEIGHS_CHANNELS: tl.constexpr,
    IGNORED: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each of a sample's programs sums every so-manieth block of pixels into its row of ``out``."""
    sample, channel = tl.program_id(0) // programs, tl.arange(0, CHANNELS)
    on_factor, off_factor = _factors(on, sample, channel, classes), _factors(off, sample, channel, classes)
    zeros = tl.zeros((CHANNELS, BLOCK), tl.float32)
    overlap, predicted, volume, total, count, any_bad = zeros, zeros, zeros, zeros, zeros, zeros != 0
    for block in range(tl.program_id(0) % programs, tl.cdiv(pixels, BLOCK), programs):
        pixel = block * BLOCK + tl.arange(0, BLOCK)
        inside = pixel < pixels
        x = _logits(head, small, large, sample, channel, pixel, classes, inside)
        t, w, bad = _target(target, weight, sample, channel, pixel, classes, inside, LABELS, WEIGHS_CHANNELS, IGNORED)
        p, losses, _ = _pixel_losses(x, t, w, on_factor, off_factor, smoothing, channel, classes, KIND)
        overlap, predicted, volume = overlap + w * t * p, predicted + w * p, volume + w * t
        total, count, any_bad = total + losses, count + w, any_bad | bad
    if KIND != "squared":
        tl.device_assert(tl.max(any_bad.to(tl.int32)) == 0, _BAD_TARGET)
    if LABELS:
        count = volume * on_factor
    elif KIND == "softmax":
        count /= classes
    if DICE:
        row = out + tl.program_id(0).to(tl.int64) * (3 * classes + 2)
        tl.store(row + channel, tl.sum(overlap, 1), channel < classes)
        tl.store(row + classes + channel, tl.sum(predicted, 1), channel < classes)
        tl.store(row + 2 * classes, tl.sum(total))
        tl.store(row + 2 * classes + 1 + channel, tl.sum(volume, 1), channel < classes)
        tl.store(row + 3 * classes + 1, tl.sum(count))
    else:
        row = out + tl.program_id(0).to(tl.int64) * 2
        tl.store(row, tl.sum(total))
        tl.store(row + 1, tl.sum(count))


@triton.jit
def _reached(source, place, small, large, reach):
    """The ``place``-th enlarged pixel near each of the head's pixels, and the share that it takes of that one."""
    pixel, step, share = 0, 1, 1.0
    for axis in tl.static_range(len(small) - 1, -1, -1):
        own = source % small[axis]
        index = tl.maximum((2 * own - 1) * large[axis] + small[axis], 0) // (2 * small[axis]) + place % reach[axis]
        low, high, fraction = _blend(index, small[axis], large[axis])
        taken = tl.where(low == own, 1 - fraction, 0.0) + tl.where(high == own, fraction, 0.0)
        pixel, share = pixel + index * step, share * tl.where(index < large[axis], taken, 0.0)
        source, place, step = source // small[axis], place // reach[axis], step * large[axis]
    return pixel, share


@triton.jit(do_not_specialize=["programs"])
def gradient(
    out, programs, slopes, reach, places, head, target, weight, on, off, small, large, classes, pixels, smoothing,
    KIND: tl.constexpr, DICE: tl.constexpr, LABELS: tl.constexpr, WEIGHS_CHANNELS: tl.constexpr,
    IGNORED: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Each program writes the gradient of a few of the head's ``pixels``.

    An enlarged head's pixel gathers its own from the ``places`` within its ``reach``, ``LANES`` at a time. So each
    enlarged pixel is worked out once for each corner that it blends: the price of doing without atomics.
    """
    sample, channel = tl.program_id(0) // programs, tl.arange(0, CHANNELS)
    on_factor, off_factor = _factors(on, sample, channel, classes), _factors(off, sample, channel, classes)
    if DICE:
        row = slopes + sample.to(tl.int64) * (2 * classes + 1)
        a = tl.load(row + channel, channel < classes, 0)[:, None]
        b = tl.load(row + classes + channel, channel < classes, 0)[:, None]
        c = tl.load(row + 2 * classes)
    else:
        c = tl.load(slopes + sample)
    first = tl.program_id(0) % programs * (BLOCK // LANES)
    total = tl.zeros((CHANNELS, BLOCK), tl.float32)
    for start in range(0, places, LANES):
        if small is None:
            pixel = first + tl.arange(0, BLOCK)
            inside = pixel < pixels
        else:
            source, place = first + tl.arange(0, BLOCK) // LANES, start + tl.arange(0, BLOCK) % LANES
            pixel, share = _reached(source, place, small, large, reach)
            inside = (source < pixels) & (place < places) & (share != 0)
        x = _logits(head, small, large, sample, channel, pixel, classes, inside)
        t, w, _bad = _target(target, weight, sample, channel, pixel, classes, inside, LABELS, WEIGHS_CHANNELS, IGNORED)
        p, _, slope = _pixel_losses(x, t, w, on_factor, off_factor, smoothing, channel, classes, KIND)
        slope *= c
        if DICE:
            slope += w * (a * t + b) * (p if KIND == "softmax" else p * (1 - p))
        if KIND == "softmax":
            slope -= p * tl.sum(slope, 0)[None, :]
        if small is not None:
            slope *= share[None, :]
        total += slope
    if LANES > 1:
        total = tl.sum(tl.reshape(total, (CHANNELS, BLOCK // LANES, LANES)), 2)
    own = first + tl.arange(0, BLOCK // LANES)
    tl.store(_address(out, sample, channel, own), total, (channel < classes)[:, None] & (own < pixels)[None, :])
