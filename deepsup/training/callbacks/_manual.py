"""What ``GradientLogger`` follows under manual optimization: several optimizers, and any order of backward and step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ...gradients.per_head._accumulator import HeadGradients


class TrackedOptimizer:
    """One optimizer, and the head gradients that its parameters have gathered since they were last zeroed.

    Attributes:
        steps: How many it has taken.
        is_logged: Lightning has announced the step that it is taking. LBFGS does so several times.
        is_complete: Every backward behind its parameters' gradients was seen, and came from a loss.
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
