"""Knowledge distillation from one head to another."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..supervision._errors import SupervisionError, describe
from ..supervision._sample_scores import SampleScores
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
        return self._sample_scores(head, target, mask).loss()

    def _sample_scores(self, head: Tensor, target: Tensor, mask: Tensor | None) -> SampleScores:
        if not isinstance(target, Tensor) or not target.is_floating_point() or target.ndim < 2:
            raise SupervisionError(
                f"Distill's target is a teacher's logits, but is {describe(target)}, and not floats (B, C, *S). "
                "Name the teacher: Term(Distill(), teacher='main')."
            )
        teacher, weight = fit_target(head, target).detach(), fit_mask(head, mask, self._check)
        student = flat(head)
        if weight is not None:
            if weight.shape[1] > 1:
                raise SupervisionError(f"Distill can't mask single classes, but its mask is {describe(mask)}.")
            student, teacher = (torch.where(weight != 0, logits, 0) for logits in (student, teacher))
        log_student, log_teacher = (self._log_probabilities(x.to(sum_dtype(head))) for x in (student, teacher))
        # A class that the teacher rules out with -inf would give 0 · inf.
        gaps = torch.where(log_teacher.isneginf(), 0, log_teacher - log_student)
        costs = (log_teacher.exp() * gaps).sum(1, keepdim=True) * self.temperature**2
        counted = torch.ones_like(costs) if weight is None else weight.expand_as(costs)
        return SampleScores.of_pixels((costs if weight is None else costs * weight).sum((1, 2)), counted.sum((1, 2)))

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        logits = logits / self.temperature
        return F.logsigmoid(torch.cat([logits, -logits], 1)) if logits.shape[1] == 1 else logits.log_softmax(1)
