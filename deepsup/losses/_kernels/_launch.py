"""The arguments and the grid of Triton's kernels. Importing this imports Triton."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ...supervision._rescale import Size, can_hold
from .._targets import flat
from . import _triton
from ._pixels import PixelLoss

_MOST_WARPS = 4096  # of one sample's sums. It does not depend on the card, so that the order of the sums doesn't
_FEWEST_TURNS = 8  # of a program's loop, so that its closing sums are a small part of its work


class Launch:
    """Both kernels for one head, scored at ``size``."""

    def __init__(self, pixels: PixelLoss, head: Tensor, size: Size) -> None:
        self._shape, self._head, self._size = head.shape, flat(head), size
        (batch, classes), small = head.shape[:2], tuple(head.shape[2:])
        is_enlarged, weight, ignored = small != size, pixels.weight, pixels.ignore_index
        self._reach = tuple(1 if old == new else -(-2 * new // old) for old, new in zip(small, size, strict=True))
        channels = 1 << (classes - 1).bit_length()
        self._warps, self._block = _warps_and_block(channels, is_enlarged)
        self._lanes = min(self._block, 1 << max(math.prod(self._reach) // _FEWEST_TURNS, 1).bit_length() - 1)
        constants = {
            "KIND": pixels.kind,
            "DICE": pixels.dice,
            "LABELS": pixels.has_labels(),
            "WEIGHS_CHANNELS": weight is not None and weight.shape[1] > 1,
            "IGNORED": float(ignored) if ignored is not None and can_hold(pixels.target.dtype, ignored) else None,
            "CHANNELS": channels,
            "BLOCK": self._block,
        }
        on, off = (None if factor is None else factor.expand(batch, classes, 1) for factor in (pixels.on, pixels.off))
        tensors = {"head": self._head, "target": pixels.target, "weight": weight, "on": on, "off": off}
        self._arguments: dict[str, Any] = {
            **{name: None if tensor is None else _view(tensor) for name, tensor in tensors.items()},
            "small": small if is_enlarged else None,
            "large": size if is_enlarged else None,
            "classes": classes,
            "smoothing": pixels.smoothing,
            **constants,
        }
        kinds = [None if tensor is None else (tensor.dtype, tensor.stride(2) == 1) for tensor in tensors.values()]
        self.variant: Hashable = (head.device, is_enlarged and len(size), self._lanes, *constants.values(), *kinds)

    @staticmethod
    def fits(head: Tensor, size: Size) -> bool:
        """Whether places within one channel of one sample can be worked out in 32 bits."""
        small = head.shape[2:]
        products = [] if small == size else [2 * old * new for old, new in zip(small, size, strict=True)]
        return max(math.prod(small), math.prod(size), *products) < 2**29

    def sums(self) -> Tensor:
        (batch, classes), pixels = self._shape[:2], math.prod(self._size)
        programs = min(-(-pixels // (self._block * _FEWEST_TURNS)), _MOST_WARPS // self._warps)
        width = 3 * classes + 2 if self._arguments["DICE"] else 2
        out = self._head.new_empty(batch, programs, width, 1, dtype=torch.float32)
        self._run(_triton.sums, out=out, programs=programs, pixels=pixels)
        return out.sum(1)

    def gradient(self, slopes: Tensor, out: Tensor | None = None) -> Tensor:
        out, pixels = torch.empty_like(self._head) if out is None else out, self._head.shape[2]
        self._run(
            _triton.gradient,
            out=_view(out),
            programs=-(-pixels * self._lanes // self._block),
            slopes=slopes.contiguous(),
            reach=self._arguments["small"] and self._reach,
            places=math.prod(self._reach),
            pixels=pixels,
            LANES=self._lanes,
        )
        return out.view(self._shape)

    def _run(self, kernel: Any, **own: Any) -> None:
        with torch.cuda.device_of(self._head):
            _start(kernel, len(self._head) * own["programs"], self._warps, **own, **self._arguments)


def _start(kernel: Any, grid: int, warps: int, /, **arguments: Any) -> None:
    """Without ``debug``, Triton drops our assertion. Without ``maxnreg``, NVIDIA's assembler spills to stay at 128."""
    registers = {} if torch.version.hip else {"maxnreg": min(168, 2**16 // (32 * warps))}
    kernel[(grid,)](**arguments, **registers, num_warps=warps, debug=True, sanitize_overflow=False)


def _warps_and_block(channels: int, is_enlarged: bool) -> tuple[int, int]:
    """The fewest warps that hold 16 pixels, which fill a memory transaction. One warp needs no barriers."""
    held, most = (128, 8) if is_enlarged else (256, 16)  # elements for each warp, and warps: more would spill registers
    warps = min(max(channels * 16 // held, 1), most)
    return warps, warps * held // channels


def _view(tensor: Tensor) -> tuple[Any, ...]:
    """A weight that holds for all pixels has one value, and so no stride."""
    return tensor, *tensor.stride()[:2], 0 if tensor.shape[2] == 1 else tensor.stride(2)
