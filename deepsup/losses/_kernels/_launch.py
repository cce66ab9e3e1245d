"""The arguments and the grid of Triton's kernels. Importing this imports Triton."""

import math
from collections.abc import Hashable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...supervision._rescale import Size, can_hold
from .._targets import flat
from . import _triton
from ._pixels import PixelLoss

_MOST_WARPS = 4096  # for one sample. It does not depend on the GPU, so that the order of the sums doesn't
_FEWEST_TURNS = 8  # of a program's loops, so that its opening and its closing sums are a small part of its work
# What the torch path costs on an enlarged head, in elements that the kernels visit, by the benchmark's counts.
_TORCH_ELEMENT, _TORCH_LAUNCHES = 7, 2**24


class Launch:
    """Both kernels for one head, scored at ``size``."""

    def __init__(self, pixels: PixelLoss, head: Tensor, size: Size) -> None:
        (batch, classes), small = head.shape[:2], tuple(head.shape[2:])
        self._shape, self._head, self._size, self._is_enlarged = head.shape, flat(head), size, small != size
        axes, weight, ignored = len(size) * self._is_enlarged, pixels.weight, pixels.ignore_index
        cells, places = _cells_and_places(small, size)
        warps, block = _warps_and_block(pixels, self._head, self._is_enlarged)
        blocks = -(-cells // block)
        tasks, self._visits = blocks * -(-places // _triton.TASK_PLACES.value), blocks * block * places
        self._programs = min(tasks, -(-blocks * places // _FEWEST_TURNS), _MOST_WARPS // warps)
        constants = {
            "KIND": pixels.kind,
            "DICE": pixels.dice,
            "LABELS": pixels.has_labels(),
            "WEIGHS_CHANNELS": weight is not None and weight.shape[1] > 1,
            "IGNORED": float(ignored) if ignored is not None and can_hold(pixels.target.dtype, ignored) else None,
            "CLASSES": classes,
            "CHANNELS": _padded(classes),
            "BLOCK": block,
        }
        on, off = (None if factor is None else factor.expand(batch, classes, 1) for factor in (pixels.on, pixels.off))
        tensors = {"head": self._head, "target": pixels.target, "weight": weight, "on": on, "off": off}
        self._arguments: dict[str, Any] = {
            "programs": self._programs,
            "tasks": tasks,
            "cells": cells,
            "places": places,
            "small": tuple(map(_encoded, small[:axes])),
            "large": tuple(map(_encoded, size[:axes])),
            **tensors,
            "strides": tuple(() if tensor is None else self._strides(tensor) for tensor in tensors.values()),
            "smoothing": pixels.smoothing,
            **constants,
            "num_warps": warps,
        }
        if not torch.version.hip:  # else NVIDIA's assembler spills to stay at 128 registers
            self._arguments["maxnreg"] = 255 if axes == 3 else min(168, 2**16 // (32 * warps))
        kinds = [None if tensor is None else (tensor.dtype, tensor.stride(2) == 1) for tensor in tensors.values()]
        self.variant: Hashable = (head.device, axes, *constants.values(), *kinds)

    def suits(self) -> bool:
        """Whether the kernels can count this head's pixels in 32 bits, may use atomics, and beat the torch path.

        They lose where most lanes idle: on a head of a few pixels, or where cells hold far fewer than the fullest.
        """
        if not self._is_enlarged:
            return self._visits < 2**29
        batch, classes, *small = self._shape
        largest = max(self._visits, *(2 * old * new for old, new in zip(small, self._size, strict=True)))
        excess = batch * classes * (self._visits - _TORCH_ELEMENT * max(math.prod(small), math.prod(self._size)))
        return largest < 2**29 and excess < _TORCH_LAUNCHES and not torch.are_deterministic_algorithms_enabled()

    def sums(self) -> Tensor:
        batch, classes = self._shape[:2]
        width = 3 * classes + 2 if self._arguments["DICE"] else 2
        out = self._head.new_empty(batch, self._programs, width, 1, dtype=torch.float32)
        self._run(_triton.sums, out=out)
        return out.sum(1)

    def gradient(self, slopes: Tensor, out: Tensor | None = None) -> Tensor:
        """An enlarged head's gradient is added up in ``out``, so that starts as zeros, and in float32."""
        if out is None and self._is_enlarged:
            out = torch.zeros_like(self._head, dtype=torch.float32)
        elif out is None:
            out = torch.empty_like(self._head)
        self._run(_triton.gradient, out=out, out_strides=self._strides(out), slopes=slopes.contiguous())
        return out.view(self._shape)

    def _strides(self, tensor: Tensor) -> tuple[Any, ...]:
        """The compiler lays a warp's lanes along a stride that it knows to be 1, and else along the cells first.

        An enlarged head needs the latter, which leaves each thread several channels of one cell. An axis of length 1
        has no stride: that is how a weight holds for all pixels.
        """
        by_sample, *inner = (step * (length > 1) for length, step in zip(tensor.shape, tensor.stride(), strict=True))
        known = [tl.constexpr(_encoded(1)) if step == 1 and not self._is_enlarged else _encoded(step) for step in inner]
        return _encoded(by_sample), *known

    def _run(self, kernel: Any, **own: Any) -> None:
        with torch.cuda.device_of(self._head):
            _start(kernel, len(self._head) * self._programs, **own, **self._arguments)


def _start(kernel: Any, grid: int, /, **arguments: Any) -> None:
    """Launch a kernel. Without ``debug``, Triton would drop our assertion."""
    kernel[(grid,)](**arguments, debug=True, sanitize_overflow=False)


def _cells_and_places(small: Size, large: Size) -> tuple[int, int]:
    """How many cells a sample has, those beyond the outermost pixels included, and the most pixels that one holds."""
    if small == large:
        return math.prod(small), 1
    return math.prod(old + 1 for old in small), math.prod(-(-new // old) for old, new in zip(small, large, strict=True))


def _warps_and_block(pixels: PixelLoss, head: Tensor, is_enlarged: bool) -> tuple[int, int]:
    """A program's warps and cells. One warp needs no barriers, and more values for each thread would spill."""
    classes = head.shape[1]
    if is_enlarged:
        lanes = _padded(-(-classes // 5))  # for one cell; a thread holds up to five channels, at each corner
        return max(lanes // 32, 1), max(32 // lanes, 1)
    # Unless all that is read lies along the channels, it takes 16 pixels to fill a memory transaction.
    fewest = 1 if head.stride(1) == 1 and pixels.can_index() else 16
    warps = min(max(_padded(classes) * fewest // 256, 1), 16)
    return warps, warps * 256 // _padded(classes)


def _padded(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _encoded(number: int) -> int:
    """The number as one that is not 1 or a multiple of 16, for which Triton would recompile inside a tuple."""
    return 2 * number + 3
