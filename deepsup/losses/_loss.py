"""What the dense losses share."""

from abc import ABC, abstractmethod
from numbers import Real
from typing import ClassVar

from torch import Tensor, nn

from ..supervision._errors import SupervisionError
from ..supervision._traits import Activation
from ._stage import Stage
from ._values import ValueCheck


class DenseLoss(nn.Module, ABC):
    """A loss in two stages, so that the criterion can share the first among the heads of one scale."""

    _activation: ClassVar[Activation | None] = None  # what it puts the head through
    _compares_classes = False  # asked for each head, and a Module is slow to say that it lacks an attribute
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
    def _stages(self, head: Tensor, target: Tensor, mask: Tensor | None) -> Stage:
        """Do all that depends on the target alone. Of ``head`` it reads only shape, dtype and device."""
