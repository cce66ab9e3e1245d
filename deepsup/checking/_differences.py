"""A claimed gradient against finite differences, with no false alarm at kinks, ties or in low precision."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

Function = Callable[[Tensor], Sequence[Tensor]]

_STEPS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)  # of the input's typical size
_TOLERANCE = 1e-3


class Incomparable(Exception):
    """Finite differences can't tell. The message says why."""


def in_float64(values: Tensor) -> Tensor:
    """A float64 copy on the host, since MPS has no float64."""
    return values.detach().cpu().double()


def disagreement(function: Function, x: Tensor) -> str | None:
    """How the gradient of ``function`` near ``x`` differs from its slope, if it does.

    Both are projected on a random direction. The general test is made at a nudged ``x``, where no two values
    tie and none sits on a kink. Ties get a test of their own.
    """
    generator = torch.Generator().manual_seed(0)  # the function may reset the global one

    def noise(like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=generator, dtype=torch.float64).to(like.dtype).to(like.device)

    size = float(in_float64(x).square().mean().sqrt()) or 1.0
    # Towards 0 and never across it, so that probabilities and the like stay what they are.
    nudged = torch.where(x == 0, 0.05 * size * noise(x), x * (1 - 0.05 * noise(x)))
    room = nudged.abs().clamp(max=size)
    outputs = _at(function, nudged)
    if not all(torch.allclose(a, b, equal_nan=True) for a, b in zip(outputs, _at(function, nudged), strict=True)):
        raise Incomparable("it draws from a random generator of its own")
    if any(map(_is_half, outputs)):
        raise Incomparable("it computes in half precision")
    weights = [(2 * noise(output) - 1) * output.isfinite() for output in outputs]
    found = _compare(function, nudged, (2 * noise(x) - 1) * room, weights, _STEPS)
    if found or x.dtype != torch.float64 or x.unique().numel() == x.numel():
        return found

    # Equal values move alike, so they stay tied; outputs with a kink or a jump on that path are left out.
    together = (1.5 + torch.sin(x * (1e3 / size))) * size
    below, at, above = (_at(function, x + step * together) for step in (-1e-5, 0, 1e-5))
    smooth = [(b + a - 2 * m).abs() <= 1e-2 * (a - b).abs() for b, m, a in zip(below, at, above, strict=True)]
    found = _compare(function, x, together, [w * s for w, s in zip(weights, smooth, strict=True)], _STEPS[:2])
    return found and f"where input values tie, {found}"


def _is_half(output: Tensor) -> bool:
    """Whether it has 16-bit values only, and too many of them to be rounded on purpose."""
    values = output[output.isfinite()].unique()
    fits = any(torch.equal(values, values.to(dtype).double()) for dtype in (torch.half, torch.bfloat16))
    return fits and len(values) > min(output.numel() / 8, 256) + 2 and not torch.equal(values, values.round())


def _at(function: Function, x: Tensor) -> list[Tensor]:
    return [in_float64(output) for output in function(x.detach().requires_grad_())]


def _compare(
    function: Function, x: Tensor, direction: Tensor, weights: list[Tensor], steps: Sequence[float]
) -> str | None:
    x = x.detach().requires_grad_()
    outputs = function(x)
    seeds = [w.to(output.dtype, copy=True).to(output.device) for w, output in zip(weights, outputs, strict=True)]
    (gradient,) = torch.autograd.grad(outputs, x, seeds, allow_unused=True, materialize_grads=True)
    terms = in_float64(gradient.to_dense()) * direction.cpu()
    claimed, typical = float(terms.sum()), float(terms.norm())

    slopes = []
    for step in steps:
        pairs = zip(_at(function, x + step * direction), _at(function, x - step * direction), weights, strict=True)
        slopes.append(sum(float(torch.where(w != 0, (a - b) * w, 0).sum()) for a, b, w in pairs) / (2 * step))
        if abs(slopes[-1] - claimed) <= _TOLERANCE * max(typical, abs(slopes[-1])):
            return None
    # Only a slope that two step sizes agree on is evidence. One float32 number doesn't feel the smallest steps.
    lone = sum(map(Tensor.numel, outputs)) == 1
    for slope, next_slope in pairwise(slopes):
        numb = lone and slope == 0 and any(slopes)
        if not numb and math.isfinite(claimed) and abs(claimed - slope) > 20 * abs(next_slope - slope):
            return f"it gives a slope of {claimed:.4g} where finite differences give {slope:.4g}"
    return None
