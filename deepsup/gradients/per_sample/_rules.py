"""Each sample's squared gradient norm in one layer, from the layer's input and its output's gradient.

A rule takes ``(layer, x, g)`` with the batch axis first, and returns ``(B,)``, over the trained parameters.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._torch_private import padding_of, parameter_slots

Rule = Callable[[Any, Tensor, Tensor], Tensor]

_FORWARDS = ("forward", "_conv_forward")
_PATCH_BUDGET = 1 << 18  # elements of unfolded input at a time, to stay near the cache


def _trained(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad


def _squares(gradients: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(gradients, dim=tuple(range(1, gradients.ndim)))
    return norms.square()


def _per_channel(values: Tensor) -> Tensor:
    return values.sum(tuple(range(2, values.ndim))) if values.ndim > 2 else values


def _outer_products(a: Tensor, b: Tensor) -> Tensor:
    """‖Σₜ aₜ bₜᵀ‖² for ``a`` of ``(B, G, T, m)`` and ``b`` of ``(B, G, T, n)``, summed over the groups G."""
    (positions, m), n = a.shape[-2:], b.shape[-1]
    if 2 * positions * (m + n) < m * n and not a.is_mps:  # Σₜₛ (aₜ·aₛ)(bₜ·bₛ), with no gradient formed
        x, y = a.double(), b.double()  # the terms can be far larger than their sum
        return ((x @ x.mT) * (y @ y.mT)).sum((1, 2, 3)).clamp_min(0).to(a.dtype)
    return _squares(b.mT @ a)


def _linear(layer: nn.Linear, x: Tensor, g: Tensor) -> Tensor:
    x, g = (values.reshape(len(g), 1, -1, values.shape[-1]) for values in (x, g))
    return _with_bias(layer, g[:, 0].mT, lambda: _outer_products(x, g))


def _windows(layer: Any, padded: Tensor, other: Tensor) -> Tensor:
    """The kernel's gradient pairs each position of ``other`` with one window of ``padded``."""
    spatial, dims = other.shape[2:], other.ndim - 2
    # (B, G, *S, C/G): with the channels last, unfolding copies long runs.
    windows, other = (x.unflatten(1, (layer.groups, -1)).movedim(2, -1) for x in (padded, other))
    windows = windows.contiguous()
    strides, dilations = _by_axis(layer, layer.stride), _by_axis(layer, layer.dilation)
    for axis, (size, stride, dilation) in enumerate(zip(layer.weight.shape[2:], strides, dilations, strict=True)):
        windows = windows.unfold(axis + 2, (size - 1) * dilation + 1, stride)[..., ::dilation]
        windows = windows.narrow(axis + 2, 0, spatial[axis])
    windows = windows.movedim(2 + dims, -1)
    chunk = max(1, _PATCH_BUDGET // math.prod(windows.shape[1:]))
    return torch.cat(
        [
            _outer_products(*(part.reshape(len(part), layer.groups, spatial.numel(), -1) for part in parts))
            for parts in zip(windows.split(chunk), other.split(chunk), strict=True)
        ]
    )


def _by_axis(layer: Any, value: Any) -> list[int]:
    """People edit a layer after it is made, as to dilate an encoder, and torch takes one number for all axes."""
    values = [value] if isinstance(value, int) else list(value)
    return values * (layer.weight.ndim - 2) if len(values) == 1 else values


def _padding(layer: Any) -> list[int]:
    """As ``F.pad`` takes it, from what the layer's ``forward`` reads."""
    if layer.padding_mode != "zeros":
        return padding_of(layer)
    if layer.padding == "same":
        totals = [d * (k - 1) for d, k in zip(_by_axis(layer, layer.dilation), layer.weight.shape[2:], strict=True)]
    else:
        totals = [2 * amount for amount in _by_axis(layer, 0 if layer.padding == "valid" else layer.padding)]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


def _with_bias(layer: Any, g: Tensor, weight: Callable[[], Tensor]) -> Tensor:
    total = weight() if _trained(layer.weight) else g.new_zeros(len(g))
    return total + _squares(_per_channel(g)) if _trained(layer.bias) else total


def _convolution(layer: Any, x: Tensor, g: Tensor) -> Tensor:
    padding, mode = _padding(layer), layer.padding_mode.replace("zeros", "constant")
    return _with_bias(layer, g, lambda: _windows(layer, F.pad(x, padding, mode) if any(padding) else x, g))


def _transposed(layer: Any, x: Tensor, g: Tensor) -> Tensor:
    """The mirror image of a convolution: the windows lie in the output."""
    return _with_bias(layer, g, lambda: _windows(layer, F.pad(g, _padding(layer)), x))


def _scale(layer: Any, g: Tensor, normalised: Callable[[], Tensor]) -> Tensor:
    return _with_bias(layer, g, lambda: _squares(_per_channel(normalised().mul_(g))))


def _group_norm(layer: nn.GroupNorm, x: Tensor, g: Tensor) -> Tensor:
    return _scale(layer, g, lambda: F.group_norm(x, layer.num_groups, eps=layer.eps))


def _instance_norm(layer: Any, x: Tensor, g: Tensor) -> Tensor:
    if layer.track_running_stats and not layer.training:
        return _batch_norm(layer, x, g)
    return _scale(layer, g, lambda: F.instance_norm(x, eps=layer.eps))


def _batch_norm(layer: Any, x: Tensor, g: Tensor) -> Tensor:
    mean, variance = layer.running_mean.to(x.dtype), layer.running_var.to(x.dtype)
    return _scale(layer, g, lambda: F.batch_norm(x, mean, variance, eps=layer.eps))


def _layer_norm(layer: nn.LayerNorm, x: Tensor, g: Tensor) -> Tensor:
    x, g = (values.reshape(len(g), -1, math.prod(layer.normalized_shape)) for values in (x, g))
    return _scale(layer, g.mT, lambda: F.layer_norm(x, x.shape[-1:], eps=layer.eps).mT)


def _embedding(layer: nn.Embedding, x: Tensor, g: Tensor) -> Tensor:
    """A sample's gradient has a row for each distinct index in it."""
    indices, order = x.reshape(len(g), -1).sort(1)
    g = g.reshape(len(g), -1, layer.weight.shape[1]).take_along_dim(order[..., None], 1)
    if layer.padding_idx is not None:
        g = g.masked_fill((indices == layer.padding_idx)[..., None], 0)
    rows = (indices.diff(dim=1, prepend=indices[:, :1]) != 0).cumsum(1)
    return _squares(torch.zeros_like(g).scatter_add_(1, rows[..., None].expand_as(g), g))


# By exact type, since a subclass may compute anything; with the fewest axes that an input with a batch has.
_RULES: dict[type[nn.Module], tuple[Rule, int]] = {
    nn.Linear: (_linear, 2),
    nn.Conv1d: (_convolution, 3),
    nn.Conv2d: (_convolution, 4),
    nn.Conv3d: (_convolution, 5),
    nn.ConvTranspose1d: (_transposed, 3),
    nn.ConvTranspose2d: (_transposed, 4),
    nn.ConvTranspose3d: (_transposed, 5),
    nn.GroupNorm: (_group_norm, 2),
    nn.InstanceNorm1d: (_instance_norm, 3),
    nn.InstanceNorm2d: (_instance_norm, 4),
    nn.InstanceNorm3d: (_instance_norm, 5),
    nn.BatchNorm1d: (_batch_norm, 2),
    nn.BatchNorm2d: (_batch_norm, 4),
    nn.BatchNorm3d: (_batch_norm, 5),
    nn.LayerNorm: (_layer_norm, 2),
    nn.Embedding: (_embedding, 1),
}


def has_rule(layer: nn.Module) -> bool:
    """Whether this is a stock layer whose ``weight`` and ``bias`` are its parameters."""
    names = parameter_slots(layer) if type(layer) in _RULES else set()
    return "weight" in names and names <= {"weight", "bias"} and vars(layer).keys().isdisjoint(_FORWARDS)


def rule_for(layer: Any, x: Tensor) -> Rule | None:
    """The rule for this call of a layer that :func:`has_rule`, if one is exact."""
    rule, fewest_axes = _RULES[type(layer)]
    if rule is _layer_norm:
        fewest_axes = len(layer.normalized_shape) + 1
    mixes_samples = (rule is _batch_norm and (layer.training or layer.running_mean is None)) or (
        rule is _embedding and layer.scale_grad_by_freq
    )
    return None if mixes_samples or x.ndim < fewest_axes or x.is_complex() else rule
