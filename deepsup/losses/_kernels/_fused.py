"""When Triton's kernels run. They are trusted on a device only once they have agreed with the torch path there."""

import functools
import importlib.util
import math
import os
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ...supervision._nested import has_own_memory
from ...supervision._rescale import Size, can_hold
from .._targets import flat
from . import _passes
from ._pixels import PixelLoss

_SWITCH = "DEEPSUP_TRITON"
_MOST_CHANNELS = 512  # a program holds all of a pixel's channels in registers
_COMPARED = 2**13  # pixels

_trusted: set[Hashable] = set()
_failed: set[torch.device] = set()


def serves(pixels: PixelLoss, head: Tensor) -> bool:
    """Whether the kernels can score heads like this one."""
    return (
        _is_on_gpu(head)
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

        launch = Launch(pixels, head, size)
        if not launch.suits():
            return None
        if launch.variant not in _trusted:
            _compare(*_synthetic(pixels, head, size))
            _trusted.add(launch.variant)
        return launch.sums()

    return _guarded(run, head.device)


def backward(pixels: PixelLoss, head: Tensor, size: Size, slopes: Tensor) -> Tensor | None:
    """The head's gradient in its own layout, or ``None``. Deterministic mode may have begun since the forward."""

    def run() -> Tensor | None:
        from ._launch import Launch

        launch = Launch(pixels, head, size)
        return launch.gradient(slopes) if launch.suits() else None

    return _guarded(run, head.device)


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


def _compare(pixels: PixelLoss, head: Tensor, size: Size) -> None:
    """Raise unless both kernels agree with the torch path."""
    from ._launch import Launch

    kernel, known = pixels.prepared(head)
    sums, kept = _passes.forward(kernel, head, size, keep=True)
    launch, own = Launch(pixels, head, size), torch.cat(sums, 1)
    if not torch.allclose(launch.sums(), torch.cat([own, *known], 1), rtol=1e-3, atol=1e-6 * math.prod(size)):
        raise ArithmeticError("their sums differ from the torch path's")
    slopes = torch.arange(own.numel(), dtype=own.dtype, device=own.device).cos().view_as(own)
    gradient = _passes.backward(kernel, head, size, slopes, kept)
    largest = gradient.abs().max().clamp_min(1e-3)
    error = gradient.div_(largest).sub_(launch.gradient(slopes / largest)).abs_().max()  # float16 can hold that
    if not error <= 1e-3 + torch.finfo(head.dtype).eps:
        raise ArithmeticError("their gradient differs from the torch path's")


def _synthetic(pixels: PixelLoss, head: Tensor, size: Size) -> tuple[PixelLoss, Tensor, Size]:
    """One sample of this kind, dtype and layout. The real values may tell nothing: NaN, all ignored, or all right."""
    generator = torch.Generator(head.device).manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.rand(1, *shape, generator=generator, dtype=torch.float32, device=head.device)

    def noise_like(real: Tensor, *size: int) -> Tensor:
        channels = real.shape[1]
        return noise(*size, channels).movedim(-1, 1) if real.stride(1) == 1 else noise(channels, *size)

    (_, classes, *small), count = head.shape, math.prod(size)
    if tuple(small) == size:
        count = min(count, _COMPARED)
        small, size = [count], (count,)
    logits = noise_like(flat(head), *small)
    dtype, weight = pixels.target.dtype, pixels.weight
    values = min(classes, 100) if pixels.has_labels() and dtype != torch.bool else 2
    target = noise_like(pixels.target, count).mul_(values).floor_().clamp_max_(values - 1).to(dtype)
    if pixels.ignore_index is not None and can_hold(dtype, pixels.ignore_index):
        target[..., 1::7] = pixels.ignore_index
    if weight is not None:
        weight = noise_like(weight, min(weight.shape[2], count))
    on, off = (None if factor is None else noise(*factor.shape[-2:])[0] for factor in (pixels.on, pixels.off))
    made = pixels._replace(target=target, weight=weight, on=on, off=off, is_clean=False)
    return made, (8 * logits - 4).to(head.dtype), size


def _is_on_gpu(head: Tensor) -> bool:
    return head.is_cuda


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
