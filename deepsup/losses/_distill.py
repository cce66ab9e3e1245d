"""Knowledge distillation from one head to another."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..supervision._errors import SupervisionError, describe
from ..supervision._nested import bare
from ..supervision._ranks import sharing_ranks
from ..supervision._rescale import Size, resize
from ..supervision._sample_scores import SampleScores, losses_over_ranks
from ._targets import fit_mask, fit_target, flat, sum_dtype
from ._values import ValueCheck


class Distill(nn.Module):
    """T² · KL(teacher ‖ student) of the softmax of logits / T, as a mean over counted samples or pixels.

    Head and target are logits, ``(B, C)`` or ``(B, C, *S)``. One channel is the logit of a sigmoid. The target gets
    no gradient. From Hinton et al., "Distilling the Knowledge in a Neural Network", 2015.

    Args:
        temperature: T. The higher it is, the more the unlikely classes count.

    >>> Distill(temperature=1)(torch.zeros(1, 2), torch.tensor([[0.0, -100.0]]))
    tensor(0.6931)
    """

    _compares_classes = True
    rescale = "area"

    def __init__(self, temperature: float = 3.0) -> None:
        super().__init__()
        if not isinstance(temperature, int | float) or not 0 < temperature < math.inf:
            raise SupervisionError(f"temperature must be a number above 0, but is {temperature!r}.")
        self.temperature = temperature
        self._check = ValueCheck()

    def forward(self, head: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """``mask`` is boolean or holds weights, ``(B, *S)`` or ``(B, 1, *S)``. Any axis may have size 1."""
        stages = self._stages(head, target, mask)
        return stages.together([(stages, head)])[0][0]

    def _stages(self, head: Tensor, target: Tensor, mask: Tensor | None) -> "_Stage":
        if not isinstance(target, Tensor) or not target.is_floating_point() or target.ndim < 2:
            raise SupervisionError(
                f"Distill's target is a teacher's logits, but is {describe(target)}, and not floats (B, C, *S). "
                "Name the teacher: Term(Distill(), teacher='main')."
            )
        teacher, weight = fit_target(head, target).detach(), fit_mask(head, mask, self._check)
        if weight is not None and weight.shape[1] > 1:
            raise SupervisionError(f"Distill can't mask single classes, but its mask is {describe(mask)}.")
        log_teacher = _log_probabilities(teacher.to(sum_dtype(head)), weight, self.temperature)
        return _Stage(log_teacher, weight, self.temperature, tuple(head.shape[2:]))

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"


class _Stage(NamedTuple):
    """The loss under one teacher, whose size is ``size``. Its tensors are ``(B, any, N)``."""

    log_teacher: Tensor
    weight: Tensor | None
    temperature: float
    size: Size

    def group(self, head: Tensor) -> Hashable:
        return head.requires_grad

    def together(self, group: Sequence[tuple["_Stage", Tensor]]) -> list[tuple[Tensor, Callable[[], SampleScores]]]:
        scores = [stage.scores(head) for stage, head in group]
        losses = losses_over_ranks(scores) if sharing_ranks(group[0][1]) > 1 else [each.loss() for each in scores]
        return [(loss, partial(scores.__getitem__, index)) for index, loss in enumerate(losses)]

    def scores(self, head: Tensor) -> SampleScores:
        log_teacher, weight, temperature, size = self
        head = bare(head).to(sum_dtype(head))
        head = head if head.shape[2:] == size else resize(head, size, "linear", None)
        # A class that the teacher rules out with -inf would give 0 · inf.
        gaps = torch.where(log_teacher.isneginf(), 0, log_teacher - _log_probabilities(flat(head), weight, temperature))
        costs = (log_teacher.exp() * gaps).sum(1, keepdim=True) * temperature**2
        counted = torch.ones_like(costs) if weight is None else weight.expand_as(costs)
        return SampleScores.of_pixels((costs * counted).sum((1, 2)), counted.sum((1, 2)))


def _log_probabilities(logits: Tensor, weight: Tensor | None, temperature: float) -> Tensor:
    logits = (logits if weight is None else torch.where(weight != 0, logits, 0)) / temperature
    return F.logsigmoid(torch.cat([logits, -logits], 1)) if logits.shape[1] == 1 else logits.log_softmax(1)
