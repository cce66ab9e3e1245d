"""Each sample's gradient of an operation's weight, from what autograd saved and the gradient of the output.

A rule takes a :class:`Use`, and returns a function from that gradient ``g`` to the samples' gradients: ``(B, *shape)``,
or an ``Outer``. It returns ``None`` where it does not apply. It reads all saved values before it returns.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...supervision._nested import widen
from ._layout import Layout
from ._outer import Outer, prefers_gram

BySample = Callable[[Tensor], Tensor | Outer]


class Use(NamedTuple):
    """One operand of one operation, which all samples share.

    Attributes:
        slot: Its position among the operation's tensors.
        shape: Its shape.
        output: The shape of the operation's output.
        layout: Where the samples lie in that output.
        saved: Gives what the operation saved for its backward, by the name in torch's ``derivatives.yaml``.
    """

    slot: int
    shape: torch.Size
    output: torch.Size
    layout: Layout
    saved: Callable[[str], Any]


def _broadcast(
    use: Use, times: Callable[[Tensor], Tensor] = lambda g: g, shape: Sequence[int] | None = None
) -> BySample | None:
    """The rule for an operand that is broadcast or repeated from ``shape``. ``times`` applies the derivative."""
    shape = use.shape if shape is None else shape
    sizes = [1] * (len(use.output) - len(shape)) + list(shape)
    if use.layout.inner % sizes[use.layout.axis]:  # the samples have different parts of it
        return None

    def by_sample(g: Tensor) -> Tensor:
        g = use.layout.split(times(g))
        tiles = [count for length, size in zip(g.shape[1:], sizes, strict=True) for count in (length // size, size)]
        g = g.reshape(len(g), *tiles)
        axes = [axis for axis in range(1, g.ndim, 2) if g.shape[axis] != 1]
        return (g.sum(axes) if axes else g).reshape(len(g), *use.shape)

    return by_sample


def _scaled(g: Tensor, factor: float) -> Tensor:
    return g if factor == 1 else g * factor


def _add(use: Use, sign: int = 1) -> BySample | None:
    return _broadcast(use, partial(_scaled, factor=sign * use.saved("alpha") if use.slot else 1))


def _multiply(use: Use) -> BySample | None:
    other = use.saved("self" if use.slot else "other")
    return _broadcast(use, lambda g: g * other)


def _divide(use: Use) -> BySample | None:
    divisor = use.saved("other")
    if use.slot == 0:
        return _broadcast(use, lambda g: g / divisor)
    dividend = use.saved("self")
    return _broadcast(use, lambda g: -g * dividend / divisor / divisor)


def _add_product(use: Use) -> BySample | None:
    if use.slot == 0:
        return _broadcast(use)
    other, value = use.saved("tensor2" if use.slot == 1 else "tensor1"), use.saved("value")
    return _broadcast(use, lambda g: _scaled(g * other, value))


def _where(use: Use) -> BySample | None:
    condition = use.saved("condition")
    return _broadcast(use, lambda g: g.masked_fill(condition if use.slot else ~condition, 0))


def _prelu(use: Use) -> BySample | None:
    x = use.saved("self")
    return _broadcast(use, lambda g: g * x.clamp_max(0)) if use.slot else None


def _product(use: Use, names: tuple[str, str], factor: float = 1) -> BySample | None:
    """``(G, M, K) @ (G, K, N)``, or without G. The samples lie along M for the second operand, and N for the first."""
    layout, is_first = use.layout, use.slot == 0
    if layout.axis != len(use.output) - (1 if is_first else 2):
        return None
    x = use.saved(names[is_first])

    def by_sample(g: Tensor) -> Outer:
        factors = (layout.split(each) for each in (widen(x), _scaled(g, factor)))
        a, b = (each if each.ndim == 4 else each[:, None] for each in factors)
        return Outer.of(b.mT, a.mT) if is_first else Outer.of(a, b)

    return by_sample if x.layout == torch.strided else None


def _biased_product(use: Use, names: tuple[str, str]) -> BySample | None:
    if use.slot == 0:
        return _broadcast(use, partial(_scaled, factor=use.saved("beta")))
    return _product(use._replace(slot=use.slot - 1), names, use.saved("alpha"))


def _linear(use: Use) -> BySample | None:
    """On MPS, a linear layer is one operation."""
    if use.slot == 2:
        return _broadcast(use)
    if use.slot == 0 or len(use.shape) != 2 or use.layout.axis == len(use.output) - 1:
        return None
    x = use.saved("input")
    return lambda g: Outer.of(*(use.layout.split(each).flatten(1, -2)[:, None] for each in (g, widen(x))))


def _embedding(use: Use) -> BySample | None:
    return None if use.saved("scale_grad_by_freq") else _lookup(use, use.saved("indices"), use.saved("padding_idx"))


def _index(use: Use) -> BySample | None:
    """``table[indices]``, which may count from the end."""
    indices, *others = use.saved("indices")
    is_lookup = not others and len(use.shape) == 2 and indices.dtype in (torch.int32, torch.int64)
    return _lookup(use, indices % use.shape[0], -1) if is_lookup else None


def _lookup(use: Use, indices: Tensor, padding: int) -> BySample | None:
    if use.layout.axis == len(use.output) - 1:
        return None

    def by_sample(g: Tensor) -> Outer:
        rows, g = use.layout.split(indices).flatten(1).long(), use.layout.split(g).flatten(1, -2)
        g = g.masked_fill((rows == padding)[..., None], 0) if padding >= 0 else g
        return Outer(rows[:, None], g[:, None], (use.shape[0], use.shape[1]))

    return by_sample


def _by_channel(use: Use) -> list[int]:
    return [use.output[1]] + [1] * (len(use.output) - 2)


def _convolution(use: Use) -> BySample | None:
    if use.slot == 2:
        return _broadcast(use, shape=_by_channel(use))
    if use.slot == 0 or use.layout.axis != 0:
        return None
    x, groups, is_transposed = use.saved("input"), use.saved("groups"), use.saved("transposed")
    layout, kernel = use.layout, use.shape[2:]
    settings = (list(use.saved(name)) for name in ("stride", "padding", "dilation", "output_padding"))
    stride, padding, dilation, output_padding = (each * (len(kernel) // len(each)) for each in settings)

    def formed(g: Tensor) -> Tensor:
        """With the samples as further groups, one call gives the gradient of each."""
        g, inputs = (layout.split(each).transpose(0, 1).flatten(1, 2) for each in (g, widen(x)))
        weight = g.new_empty(layout.batch * use.shape[0], *use.shape[1:])
        options = stride, padding, dilation, is_transposed, output_padding, layout.batch * groups
        _, gradients, _ = torch.ops.aten.convolution_backward(g, inputs, weight, None, *options, [False, True, False])
        return torch.unflatten(gradients, 0, (layout.batch, -1))

    def factored(g: Tensor) -> Outer:
        """Each position of the output pairs with a window of the input, or the reverse if it is transposed."""
        points, windows = (widen(x), g) if is_transposed else (g, widen(x))
        if any(padding):
            windows = F.pad(windows, [amount for amount in reversed(padding) for _ in range(2)])
        for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
            windows = windows.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap].narrow(axis, 0, points.shape[axis])
        return Outer.of(by_position(points), by_position(windows))

    def by_position(maps: Tensor) -> Tensor:
        """``(N, C, *S, *window)`` as ``(B, G, T, any)``."""
        maps = layout.split(maps).unflatten(2, (groups, -1)).transpose(1, 2).movedim(3, 3 + len(kernel))
        return maps.flatten(3 + len(kernel)).flatten(2, -2)

    positions = layout.outer * layout.inner * prod((x.shape if is_transposed else use.output)[2:])
    return factored if prefers_gram(positions, (use.shape[0] // groups, prod(use.shape[1:])), x) else formed


def _affine(use: Use, normalised: Callable[[], Tensor], shape: Sequence[int] | None = None) -> BySample | None:
    """A norm layer's scale and shift."""
    if use.slot == 1:
        return _broadcast(use, lambda g: normalised().mul_(g), shape)
    return _broadcast(use, shape=shape) if use.slot == 2 else None


def _standardised(x: Tensor, mean: Tensor | None, reciprocal_std: Tensor) -> Tensor:
    """The statistics have one value for each run of consecutive elements."""
    rows, scale = widen(x).reshape(reciprocal_std.numel(), -1), reciprocal_std.reshape(-1, 1)
    return (rows * scale if mean is None else (rows - mean.reshape(-1, 1)).mul_(scale)).reshape(x.shape)


def _layer_norm(use: Use, shape: Sequence[int] | None = None) -> BySample | None:
    return _affine(use, partial(_standardised, *map(use.saved, ("input", "result1", "result2"))), shape)


def _rms_norm(use: Use) -> BySample | None:
    return _affine(use, partial(_standardised, use.saved("input"), None, use.saved("result1")))


def _batch_norm(use: Use, eps: str) -> BySample | None:
    x, training, epsilon = use.saved("input"), use.saved("training"), use.saved(eps)
    mean, variance = (None if training else widen(use.saved(name)) for name in ("running_mean", "running_var"))
    return _affine(
        use, lambda: F.batch_norm(widen(x), mean, variance, training=training, eps=epsilon), _by_channel(use)
    )


# By the name of the autograd node. An instance norm's weight is repeated for each sample, and a class token expanded.
RULES: dict[str, Callable[[Use], BySample | None]] = {
    "ExpandBackward0": _broadcast,
    "RepeatBackward0": _broadcast,
    "AddBackward0": _add,
    "SubBackward0": partial(_add, sign=-1),
    "MulBackward0": _multiply,
    "DivBackward0": _divide,
    "AddcmulBackward0": _add_product,
    "WhereBackward0": _where,
    "PreluKernelBackward0": _prelu,
    "MmBackward0": partial(_product, names=("self", "mat2")),
    "BmmBackward0": partial(_product, names=("self", "mat2")),
    "AddmmBackward0": partial(_biased_product, names=("mat1", "mat2")),
    "BaddbmmBackward0": partial(_biased_product, names=("batch1", "batch2")),
    "LinearBackward0": _linear,
    "EmbeddingBackward0": _embedding,
    "IndexBackward0": _index,
    "ConvolutionBackward0": _convolution,
    "NativeLayerNormBackward0": _layer_norm,
    "NativeGroupNormBackward0": lambda use: _layer_norm(use, _by_channel(use)),
    "FusedRmsNormBackward0": _rms_norm,
    "NativeBatchNormBackward0": partial(_batch_norm, eps="eps"),
    "CudnnBatchNormBackward0": partial(_batch_norm, eps="epsilon"),
    "MiopenBatchNormBackward0": partial(_batch_norm, eps="epsilon"),
}
