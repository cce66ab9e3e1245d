"""Joining a gradient that is already known to the autograd graph."""

from typing import Any

import torch
from torch import Tensor


class KnownGradient(torch.autograd.Function):
    """A loss, or ``(B,)`` losses of which the i-th depends on row i of each head, with these ``gradients``.

    ``refusal`` is the message for a second derivative.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, gradients: list[Tensor], refusal: str, *heads: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        ctx.refusal = refusal
        return values.detach()

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(ctx.refusal)
        scaled = (each * factors[(..., *[None] * (each.ndim - factors.ndim))] for each in ctx.saved_tensors)
        return None, None, None, *scaled
