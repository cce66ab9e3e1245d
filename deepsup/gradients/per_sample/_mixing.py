"""Whether a layer's output rows are each reached by their own sample's loss alone."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._graph import GraphNode

# Which samples these operations join can depend on the data.
_SHUFFLING = ("Index", "Gather", "Scatter", "Take", "Put", "Roll", "Sort", "Topk", "CopySlices", "Sparse")
_REARRANGING = ("TBackward", "Transpose", "Permute", "View", "UnsafeView", "Reshape", "Select", "Unbind")


def may_change(names: tuple[str, ...]) -> bool:
    """Whether a graph with nodes of these names can mix other samples at each step."""
    return any(word in name for name in set(names) for word in _SHUFFLING)


def keep_samples_apart(losses: Tensor, nodes: list[GraphNode], outputs: list[GradientEdge]) -> list[bool]:
    """Send NaN back from some samples, and see that it turns up in their rows and in no others.

    This finds BatchNorm, attention across the batch and a batch on another axis, whatever code they are written in,
    and also behind a weight of 0 or a closed gate. Any two samples differ in a bit of their index, so two passes for
    each bit try every pair in both directions.
    """
    index = torch.arange(len(losses), device=losses.device)
    failed = torch.zeros(len(outputs), dtype=torch.bool, device=losses.device)
    with torch.autograd.set_detect_anomaly(False), ExitStack() as hooks:
        for node in nodes:
            if not node.name().startswith(_REARRANGING):
                hooks.enter_context(node.register_hook(_open_gate))
        for bit in range((len(losses) - 1).bit_length() if outputs else 0):
            for value in (0, 1):
                marked = (index >> bit) & 1 == value
                seed = torch.zeros_like(losses).masked_fill(marked, torch.nan)
                gradients = torch.autograd.grad(losses, outputs, seed, retain_graph=True, allow_unused=True)
                for i, gradient in enumerate(gradients):
                    failed[i] |= gradient is None or (gradient.reshape(len(index), -1).sum(1).isnan() != marked).any()
    return [not each for each in failed.tolist()]


def _open_gate(sent: tuple[Tensor | None, ...], received: tuple[Tensor | None, ...]) -> Any:
    """Let NaN through a ReLU, clamp or ``where`` that is closed today. Too much of it only makes a layer slow."""

    def opened(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or received[0] is None or gradient.is_sparse or gradient.is_complex():
            return gradient
        with suppress(RuntimeError):  # not element-wise
            return gradient + received[0].sum_to_size(gradient.shape).real.to(gradient)
        return gradient

    return tuple(map(opened, sent))
