"""The sum of squared errors."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._tiles import Sums, by_sample, staged, times, times_


class SquaredError(NamedTuple):
    """Σ w·(head − target)²."""

    target: Tensor
    weight: Tensor | None

    def formula(self, head: Tensor) -> Sums:
        return (by_sample(times((head - self.target).square(), self.weight)),)

    def forward(self, head: Tensor, work: Tensor) -> Sums:
        error = torch.sub(staged(head, work), self.target, out=work)
        total = by_sample(times_(error * error, self.weight))
        times_(error, self.weight)
        return (total,)

    def backward(self, work: Tensor, slopes: Tensor) -> None:
        work.mul_(slopes + slopes)
