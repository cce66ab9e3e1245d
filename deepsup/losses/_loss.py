"""What the dense losses share: two stages, and sums that span the ranks."""

from abc import ABC, abstractmethod
from numbers import Real
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..supervision._errors import SupervisionError
from ..supervision._ranks import sharing_ranks, sum_over_ranks
from ..supervision._traits import Activation, Stages
from ._kernel import Kernel, pixel_sums
from ._values import ValueCheck


class DenseLoss(nn.Module, ABC):
    """A loss in two stages, so that the criterion can share the first among the heads of one scale."""

    _activation: ClassVar[Activation | None] = None  # what it puts the head through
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
        return self._stages(head, target, mask).loss(head)

    @abstractmethod
    def _stages(self, head: Tensor, target: Tensor, mask: Tensor | None) -> Stages:
        """Do all that depends on the target alone. Of ``head`` it reads only shape, dtype and device."""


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


class PixelMean(NamedTuple):
    """The stages of a loss that is a kernel's one sum, divided by the weight of the pixels that count."""

    kernel: Kernel
    pixels: Tensor
    divisor: Tensor

    @classmethod
    def of(cls, kernel: Kernel, pixels: Tensor) -> "PixelMean":
        return cls(kernel, pixels, divisor(pixels))

    def loss(self, head: Tensor) -> Tensor:
        """As one process would find it on the batches of all ranks."""
        (total,) = pixel_sums(self.kernel, head)
        if sharing_ranks(head) == 1:
            return total / self.divisor
        total, pixels = over_ranks(head, total, self.pixels)
        return total / divisor(pixels)

    def terms(self, head: Tensor) -> tuple[float, Tensor]:
        return 0.0, self.loss(head)


def divisor(count: Tensor) -> Tensor:
    """``count``, or 1 where nothing counts: the mean of no pixels is 0, with a finite gradient."""
    return count + (count == 0)
