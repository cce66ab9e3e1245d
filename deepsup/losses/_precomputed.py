"""For networks that compute their own losses."""

from typing import Any

from torch import Tensor, nn

from ..supervision._errors import SupervisionError, describe


class Precomputed(nn.Module):
    """The head is a scalar loss already, as in the dict that torchvision's detectors return. The target is not read.

    In eval mode its term takes the scalar heads alone. If none comes, the module logs no ``val/loss``.

    >>> import torch
    >>> from deepsup import DeepSupervisionLoss
    >>> criterion = DeepSupervisionLoss(Precomputed(), weights={"box": 2})
    >>> criterion({"class": torch.tensor(1.0), "box": torch.tensor(0.25)})
    tensor(1.5000)
    """

    _takes_losses = True
    rescale = "none"

    def __init__(self) -> None:
        super().__init__()

    def forward(self, head: Tensor, target: Any = None) -> Tensor:
        if not isinstance(head, Tensor) or head.ndim:
            raise SupervisionError(
                f"Precomputed takes a loss, of shape (), but got {describe(head)}. Choose the losses with heads=, "
                "or reduce this one in forward with .mean()."
            )
        return head
