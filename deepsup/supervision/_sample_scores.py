"""What each sample adds to a head's loss. DDP, validation, per-sample backward and the ranking all go by this."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._ranks import sum_over_ranks, world_size


class SampleScores(NamedTuple):
    """Four ``(B,)`` vectors, of which any set of samples has the loss ``Σ own / Σ takes_part + Σ total / Σ count``.

    Attributes:
        own: The terms that are a mean over samples, such as Dice.
        takes_part: 1, or 0 for a sample that has no ``own``, as when all its pixels are ignored.
        total: The sum of the pixels' losses.
        count: The weight of the pixels that count.
        is_sum: ``total`` is not divided, as under ``reduction="sum"``.
    """

    own: Tensor
    takes_part: Tensor
    total: Tensor
    count: Tensor  # type: ignore[assignment]
    is_sum: bool = False

    @classmethod
    def of_own(cls, own: Tensor) -> "SampleScores":
        zeros = torch.zeros_like(own)
        return cls(own, torch.ones_like(own), zeros, zeros)

    @classmethod
    def of_pixels(cls, total: Tensor, count: Tensor, is_sum: bool = False) -> "SampleScores":
        zeros = torch.zeros_like(total)
        return cls(zeros, zeros, total, count, is_sum)

    def sums(self) -> Tensor:
        """The four vectors' sums. Those of several batches or ranks add up."""
        return torch.stack([self.own, self.takes_part, self.total, self.count]).sum(1)

    def share(self, sums: Tensor) -> Tensor:
        """These samples' summand in the loss of a larger set, which has these :meth:`sums`."""
        return (_mean(self.own, sums[1]) + (self.total if self.is_sum else _mean(self.total, sums[3]))).sum()

    def loss(self) -> Tensor:
        pixel_term = self.total.sum() if self.is_sum else _mean(self.total.sum(), self.count.sum())
        return _mean(self.own.sum(), self.takes_part.sum()) + pixel_term

    def alone(self) -> Tensor:
        """The loss that each sample would have in a batch of its own."""
        return self.own + (self.total if self.is_sum else _mean(self.total, self.count))


def loss_of(sums: Tensor) -> Tensor:
    """The loss of the samples that have these :meth:`SampleScores.sums`."""
    return _mean(sums[0], sums[1]) + _mean(sums[2], sums[3])


def shares_over_ranks(heads: Sequence[SampleScores]) -> Tensor:
    """``(heads, B)``: each sample's summand in each loss of the joint batch of all ranks. It takes one exchange."""
    pairs = torch.stack([vector for scores in heads for vector in scores[:4]]).unflatten(0, (len(heads), 2, 2))
    counts = sum_over_ranks(pairs[:, :, 1].sum(2, keepdim=True))
    for scores, count in zip(heads, counts, strict=True):
        if scores.is_sum:
            count[1].fill_(1)
    return _mean(pairs[:, :, 0], counts).sum(1)


def losses_over_ranks(heads: Sequence[SampleScores]) -> list[Tensor]:
    """This rank's share of each loss of the joint batch, times the number of ranks, since DDP averages gradients."""
    sums = sum_over_ranks(torch.stack([scores.sums() for scores in heads])) if heads else ()
    return [scores.share(whole) * world_size() for scores, whole in zip(heads, sums, strict=True)]


def _mean(total: Tensor, count: Tensor) -> Tensor:
    """The mean of nothing is 0, and so is its gradient."""
    return total / count.masked_fill(count == 0, torch.inf)
