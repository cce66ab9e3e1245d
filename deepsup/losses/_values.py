"""Checks on the values of targets and masks, which must not make a GPU wait at every step."""

import torch
from torch import Tensor

from .._cuda_graphs import is_captured
from .._torch_private import assert_on_device, in_func_transform
from ..supervision._errors import SupervisionError

_WAITS = 32  # checks on a GPU that may wait for it: those of a run's first few steps
ROUNDING = 1e-4  # an average of ones may come out a little above 1


class ValueCheck:
    """Raises a ``SupervisionError`` that shows a bad value, wherever looking at it is free.

    On CUDA, looking stalls the device, so only the first checks do; they catch a wrong class count or
    ignore label. Later ones, and those in a compiled graph, are assertions that the device runs itself.
    These give the same rule without the value. CUDA carries 255 characters of it at most.
    While a CUDA graph is captured, which a read would abort, nothing is checked.
    """

    def __init__(self) -> None:
        self._waits_left = _WAITS

    def reads_on_host(self, values: Tensor) -> bool:
        """Whether the next check reads the values on the host."""
        return self._may_read(values) and not is_captured(values)

    def labels(self, target: Tensor, classes: int) -> None:
        rule = (
            f"Labels are whole numbers in 0..{classes - 1}, since the head has {classes} channels. Give it "
            "one for each class, set ignore_index to the void label, and resize labels by nearest."
        )
        self._require(target, 0, classes - 1, "target", rule, whole=target.is_floating_point())

    def shares(self, target: Tensor) -> None:
        rule = "Its values must lie in 0..1. Divide a map of 0 and 255 by 255, or set ignore_index."
        self._require(target, -ROUNDING, 1 + ROUNDING, "target", rule)

    def weights(self, mask: Tensor) -> None:
        rule = "It must be boolean, or hold finite weights of 0 or more."
        self._require(mask, 0, torch.finfo(torch.float32).max, "mask", rule)

    def _may_read(self, values: Tensor) -> bool:
        if torch.compiler.is_compiling() or values.is_meta:
            return False
        return not values.is_cuda or self._waits_left > 0

    def _require(self, values: Tensor, low: float, high: float, name: str, rule: str, whole: bool = False) -> None:
        if values.numel() == 0 or values.dtype == torch.bool or in_func_transform() or is_captured(values):
            return
        values = values.detach() if values.requires_grad else values
        ends = values.aminmax()
        fraction = values.frac().amax() if whole else None
        if not self._may_read(values):
            # In uint8, a limit of 300 would wrap around.
            least, most = ends if values.dtype.itemsize > 2 else torch.stack(ends).float()
            for good in (least >= low, most <= high, *([] if fraction is None else [fraction == 0])):
                assert_on_device(good, f"deepsup: the {name} holds a bad value. {rule}")
            return
        self._waits_left -= values.is_cuda
        bad = [end for end in map(Tensor.item, ends) if not low <= end <= high]
        if bad or fraction:
            found = bad[0] if bad else values[values.frac() != 0][0].item()
            raise SupervisionError(f"The {name} holds the value {found:.10g}. {rule}")
