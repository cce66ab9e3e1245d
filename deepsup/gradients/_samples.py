"""Backward one sample at a time, as far as the heads."""

from typing import Any

import torch
from torch import Tensor

from ..supervision._head import Head, Scored, mean_of
from ..supervision._nested import map_tensors, tensors_in
from ..supervision._targets import widen
from ._graph import leaves_of, nodes_below


def sample_losses(head: Head) -> tuple[Tensor, Scored]:
    """The head's loss for each sample, shape ``(B,)``, and its mean with the mean of each part.

    Each sample's loss is computed and sent backward to the head before the next, so only one such graph is
    alive at a time. The result holds the gradients, and hands them to the network in its one backward.
    """
    sources = [tensor for tensor in dict.fromkeys(tensors_in(head.node.value)) if tensor.requires_grad]
    scored: list[Scored] = []
    rows: dict[Tensor, Tensor] = {}
    others: dict[Tensor, Tensor] = {}  # parameters that the loss itself uses
    with head.samples() as samples:
        for i, (value, fit) in enumerate(samples):
            pieces = dict(zip(tensors_in(value), tensors_in(head.node.value), strict=True))
            # In float32 until the scaler's factor arrives: in float16 most would underflow.
            leaves = {piece: widen(piece.detach()).requires_grad_() for piece in pieces if piece.requires_grad}
            loss, parts = head.score_on(map_tensors(lambda piece: leaves.get(piece, piece), value), fit)  # noqa: B023
            scored.append((loss.detach(), parts))
            source_of = {leaf: pieces[piece] for piece, leaf in leaves.items()}
            reached = [loss] if loss in source_of else leaves_of(nodes_below(loss.grad_fn))
            shared = any(leaf not in source_of for leaf in reached)  # then part of the graph may serve again
            gradients = torch.autograd.grad(loss, reached, retain_graph=shared, allow_unused=True) if reached else ()
            for leaf, gradient in zip(reached, gradients, strict=True):
                source = source_of.get(leaf, leaf)
                if gradient is None:
                    continue
                if source.shape[:1] == (len(samples),) and leaf in source_of:
                    _row(rows, source, gradient, source.shape)[i : i + 1] = gradient
                else:
                    _row(others, source, gradient, (len(samples), *source.shape))[i] = gradient
            del loss

    values = torch.stack([loss for loss, _ in scored])
    # A source that no sample's loss reached gets zeros, so that DDP finds its parameters used.
    rows |= {
        source: widen(torch.zeros_like(source))
        for source in sources
        if source not in rows and source not in others and source.ndim
    }
    losses: Tensor = _ToHeads.apply(values, list(rows.values()), *rows)
    if others:  # a node of its own: asking for these gradients then costs no pass over the heads
        losses = losses + _ToShared.apply(values, list(others.values()), *others)
    return losses, (losses.mean(), mean_of(scored)[1])


def _row(store: dict[Tensor, Tensor], key: Tensor, gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
    if key not in store:
        store[key] = torch.zeros_like(key, dtype=gradient.dtype) if shape == key.shape else gradient.new_zeros(shape)
    return store[key]


class _ToHeads(torch.autograd.Function):
    """Losses ``(B,)`` of which the i-th depends on row i of each head, with gradients that are already known."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, gradients: list[Tensor], *heads: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(rows * factors.view(-1, *[1] * (rows.ndim - 1)) for rows in ctx.saved_tensors)


class _ToShared(torch.autograd.Function):
    """Zeros ``(B,)`` that carry each sample's known gradient to tensors that all samples share."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, gradients: list[Tensor], *shared: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return torch.zeros_like(values)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(torch.tensordot(factors.to(each.dtype), each, 1) for each in ctx.saved_tensors)
