"""What the dense losses share: two stages, and sums that span the ranks."""

from abc import ABC, abstractmethod
from numbers import Real
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from ..supervision._errors import SupervisionError
from ..supervision._ranks import sharing_ranks, sum_over_ranks
from ._values import ValueCheck

Prepared = TypeVar("Prepared")


class DenseLoss(nn.Module, ABC, Generic[Prepared]):
    """A loss in two stages, so that the criterion can share the first among the heads of one scale."""

    _takes_half: ClassVar[bool] = True
    rescale: str

    def __init__(self, ignore_index: int | None) -> None:
        super().__init__()
        if ignore_index is not None and (isinstance(ignore_index, bool) or not isinstance(ignore_index, Real)):
            raise SupervisionError(
                f"ignore_index must be one label or None, but is {ignore_index!r}. For more, pass a mask."
            )
        self.ignore_index = ignore_index
        self._check = ValueCheck()

    def forward(self, head: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """The scalar loss, in float32 (float64 for a float64 head).

        ``mask`` is boolean, or holds weights of 0 or more. Its shape is ``(B, *S)`` or the head's, where
        any axis may have size 1. Where it is 0, the target may hold anything.
        """
        return self._score(head, self._prepare(head, target, mask))

    @abstractmethod
    def _prepare(self, head: Tensor, target: Tensor, mask: Tensor | None) -> Prepared:
        """All that depends on the target alone. Of ``head`` it reads only shape, dtype and device."""

    @abstractmethod
    def _score(self, head: Tensor, prepared: Prepared) -> Tensor:
        """The loss of one head. It leaves ``prepared`` as it was."""


def over_ranks(head: Tensor, *sums: Tensor) -> tuple[Tensor, ...]:
    """Each of this rank's ``sums``, totalled over the ranks in one exchange.

    DDP averages gradients where a total needs their sum, so the gradient is scaled by the number of ranks.
    """
    ranks = sharing_ranks(head)
    if ranks == 1:
        return sums
    own = torch.cat([part.flatten() for part in sums])
    totals = sum_over_ranks(own) + ranks * (own - own.detach())
    parts = totals.split([part.numel() for part in sums])
    return tuple(total.view_as(part) for total, part in zip(parts, sums, strict=True))


class Count:
    """The weight of the pixels that count on this rank."""

    def __init__(self, own: Tensor) -> None:
        self.own, self._divisor = own, divisor(own)

    def mean(self, head: Tensor, total: Tensor) -> Tensor:
        """``total / count``, as one process would find it on the batches of all ranks."""
        if sharing_ranks(head) == 1:
            return total / self._divisor
        total, count = over_ranks(head, total, self.own)
        return total / divisor(count)


def divisor(count: Tensor) -> Tensor:
    """``count``, or 1 where nothing counts: the mean of no pixels is 0, with a finite gradient."""
    return count + (count == 0)
