"""Checks on the values of targets and masks, which must not make a GPU wait at every step."""

import torch
from torch import Tensor

from deepsup.supervision._errors import SupervisionError

_WAITS = 32  # checks on a GPU that may wait for it: those of a run's first few steps


class ValueCheck:
    """Raises a ``SupervisionError`` that shows the first bad value, where looking at it is free.

    On CUDA, looking stalls the device, so only the first checks do; they catch a wrong class count or
    ignore label. Later ones, and those in a compiled graph, are assertions that the device runs itself.
    These print the same rule without the value, and end the process.
    """

    def __init__(self) -> None:
        self._waits_left = _WAITS

    def __call__(self, values: Tensor, low: float, high: float, rule: str, whole: bool = False) -> None:
        """Require ``low <= values <= high``. CUDA carries a ``rule`` of 200 characters at most."""
        if values.numel() == 0 or values.dtype == torch.bool or torch._C._are_functorch_transforms_active():
            return
        values = values.detach()
        whole = whole and values.is_floating_point()
        # In float64 or int64 a limit can't wrap around, as 300 would in uint8.
        least, most = (end if end.is_floating_point() else end.long() for end in torch.aminmax(values))
        good = (least >= low) & (most <= high)
        if whole:
            good = good & (values.frac().abs_().amax() == 0)
        if not self._may_look(values):
            torch._assert_async(good, f"deepsup: a value is out of range. {rule}")
        elif not good:
            found = least if not least >= low else most if most > high else values[values.frac() != 0][0]
            raise SupervisionError(f"Found the value {found.item():.9g}. {rule}")

    def _may_look(self, values: Tensor) -> bool:
        if torch.compiler.is_compiling() or values.is_meta:
            return False
        if not values.is_cuda:
            return True
        self._waits_left -= 1
        return self._waits_left >= 0
