"""What ``GradientLogger`` follows under manual optimization: several optimizers, and any order of backward and step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ..gradients._heads import HeadGradients
from ..supervision._engine import Step


class Followed:
    """One optimizer, and the head gradients that its parameters have gathered since they were last zeroed.

    Attributes:
        steps: How many it has taken.
        is_logged: Lightning has announced the step that it is taking. LBFGS does so several times.
        is_complete: Every backward behind its parameters' gradients was seen.
    """

    def __init__(self, optimizer: Any, steps: int) -> None:
        self.optimizer, self.steps = optimizer, steps
        self.heads: HeadGradients | None = None
        self.is_logged = self.is_complete = False

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def notice_zero_grad(self) -> None:
        gradients = [
            p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in self.parameters() if p.grad is not None
        ]
        if not any(gradient.any() for gradient in gradients):
            self.heads, self.is_complete = None, True

    def count_step(self, *_: Any) -> None:
        if not self.is_logged:
            raise RuntimeError(
                "GradientLogger did not hear of an optimizer's step. Step the optimizers that self.optimizers() "
                "returns, with use_pl_optimizer left on."
            )
        self.steps, self.heads, self.is_logged, self.is_complete = self.steps + 1, None, False, False


def shares_in(loss: Tensor, steps: list[Step], scale: Tensor) -> dict[str, Tensor]:
    """Each head's loss times the factor that it has in ``loss``, such as −1 for a critic's real samples."""
    shares: dict[str, Tensor] = {}
    for _, _, breakdown in steps:
        heads = {name: value for name, value in breakdown.losses.items() if value.requires_grad}
        whole, *own = torch.autograd.grad(
            loss, [breakdown.total, *heads.values()], retain_graph=True, allow_unused=True
        )
        for name, value in breakdown.losses.items():
            factor = dict(zip(heads, own, strict=True)).get(name)
            if factor is None and whole is not None:  # under SampleGradients the total goes round the heads' losses
                factor = whole * breakdown.weights[name]
            if factor is not None:
                shares[name] = shares.get(name, 0) + value * (factor / scale)
    return shares


@contextmanager
def only_announced_backward(parameters: list[Tensor], is_announced: Callable[[], bool]) -> Iterator[None]:
    def check(_: Tensor) -> None:
        if not is_announced():
            raise RuntimeError("GradientLogger did not hear of a backward pass. Call self.manual_backward(loss).")

    with ExitStack() as hooks:
        for parameter in parameters:
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(check))
        yield
