"""When Triton's kernels run. They are trusted on a device only once they have agreed with the torch path there."""

import functools
import importlib.util
import math
import os
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..supervision._rescale import Size
from . import _passes
from ._kernel import Tile
from ._pixels import PixelLoss
from ._targets import flat, has_own_memory

_SWITCH = "DEEPSUP_TRITON"
_DEVICES = ("cuda",)
_MOST_CHANNELS = 512  # a program holds all of a pixel's channels in registers
_COMPARED = 2**16  # pixels of a sample

_trusted: set[Hashable] = set()
_failed: set[torch.device] = set()


def serves(pixels: PixelLoss, head: Tensor) -> bool:
    """Whether the kernels can score heads like this one."""
    return (
        head.device.type in _DEVICES
        and os.environ.get(_SWITCH, "1").lower() not in ("0", "false", "no", "off")
        and head.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and head.numel() > 0
        and head.shape[1] <= _MOST_CHANNELS
        and head.device not in _failed
        and has_own_memory(head)
        and _has_triton()
    )


def forward(pixels: PixelLoss, head: Tensor, size: Size) -> Tensor | None:
    """The kernel's sums and the known ones, ``(B, any, 1)``; or ``None``, for the torch path to find them."""

    def run() -> Tensor | None:
        from ._launch import Launch

        if not Launch.fits(head, size):
            return None
        launch = Launch(pixels, head, size)
        if launch.variant not in _trusted:
            if not _agrees(pixels, head, size):
                return None
            _trusted.add(launch.variant)
        return launch.sums()

    return _guarded(run, head.device)


def backward(pixels: PixelLoss, head: Tensor, size: Size, slopes: Tensor) -> Tensor | None:
    """The head's gradient in its own dtype and layout, or ``None``."""
    from ._launch import Launch

    return _guarded(lambda: Launch(pixels, head, size).gradient(slopes), head.device)


def _guarded(run: Callable[[], Tensor | None], device: torch.device) -> Tensor | None:
    if device in _failed:
        return None
    try:
        return run()
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # the torch path would fare no better
    except Exception as error:
        _failed.add(device)
        cause = (str(error).strip().splitlines() or [""])[-1]
        warnings.warn(
            f"deepsup's Triton kernels failed on {device} ({type(error).__name__}: {cause}), so the losses use torch's "
            f"operations there. They give the same values, more slowly. Set {_SWITCH}=0 to skip the attempt.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


def _agrees(pixels: PixelLoss, head: Tensor, size: Size) -> bool:
    """Compare both kernels with the torch path, and raise if they differ. False where the values can't tell."""
    from ._launch import Launch

    pixels, head, size = _excerpt(pixels, head, size)
    kernel, known = pixels.prepared(head)
    sums, kept = _passes.forward(kernel, head, size, keep=True)
    own = torch.cat(sums, 1)
    slopes = torch.arange(own.numel(), dtype=own.dtype, device=own.device).cos().view_as(own)
    gradient = _passes.backward(kernel, head, size, slopes, kept)
    largest = gradient.abs().max().item()
    if not (own.isfinite().all() and 0 < largest < math.inf):
        return False
    launch, expected = Launch(pixels, head, size), torch.cat([own, *known], 1)
    if not torch.allclose(launch.sums(), expected, rtol=1e-3, atol=1e-6 * math.prod(size)):
        raise ArithmeticError("their sums differ from the torch path's")
    error = gradient.div_(largest).sub_(launch.gradient(slopes / largest)).abs_().max()  # float16 can hold that
    if not error <= 1e-3 + torch.finfo(head.dtype).eps:
        raise ArithmeticError("their gradient differs from the torch path's")
    return True


def _excerpt(pixels: PixelLoss, head: Tensor, size: Size) -> tuple[PixelLoss, Tensor, Size]:
    """Little enough to cost no memory, and aligned as the whole is, so that the same compiled code runs on it."""
    count = math.prod(size)
    if head.shape[2:] != size or count < 2 * _COMPARED:
        return Tile(slice(2), slice(None)).cut(pixels), head[:2], size
    start = (count - _COMPARED) // 32 * 16  # the middle, where the objects are
    tile = Tile(slice(2), slice(start, start + _COMPARED + count % 16))
    head = tile(flat(head))
    return tile.cut(pixels), head, (head.shape[2],)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
