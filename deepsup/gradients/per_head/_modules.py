"""The gradient's norm, module by module."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from .._probing import norm_of


def group_of(parameter_name: str) -> str:
    """The module two levels down that holds a parameter, such as ``model.encoder``."""
    levels = [level for level in parameter_name.split(".") if level != "_orig_mod"]
    return ".".join(levels[:-1][:2] or levels)


def squares_by_group(model: nn.Module, parameters: set[Tensor]) -> dict[str, float]:
    """The squared norm of ``.grad`` in each group, over those of the parameters that are trained."""
    named = {n: p for n, p in model.named_parameters() if p in parameters and (p.requires_grad or p.grad is not None)}
    norms = {name: norm_of(p.grad) for name, p in named.items() if p.grad is not None}
    values = dict(zip(norms, torch.stack(list(norms.values())).tolist(), strict=True)) if norms else {}
    squares: dict[str, float] = defaultdict(float)
    for name in named:
        norm = values.get(name, 0.0)
        squares[group_of(name)] += norm * norm
    return squares
