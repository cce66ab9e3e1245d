"""Stand in for torch's cross-entropy on a head that would otherwise be enlarged."""

import torch
from torch import Tensor

from ..supervision._traits import Traits, stand_ins
from ._kernels._pixels import PixelLoss
from ._reduction import Reduction
from ._stage import Stage
from ._targets import fit_target, sum_dtype
from ._values import ValueCheck

_CHECK = ValueCheck()


def _stand_in(traits: Traits, head: Tensor, target: Tensor) -> Stage | None:
    """Stages that compute torch's cross-entropy on labels. Arguments that torch would refuse are left to it."""
    options = traits.cross_entropy_options()
    if options is None:
        return None
    if (target.dtype, target.device, target.shape) != (torch.long, head.device, head.shape[:1] + head.shape[2:]):
        return None
    weight = options["weight"]
    if head.shape[1] < 2 or type(options["ignore_index"]) is not int or not (weight is None or _fits(weight, head)):
        return None
    pixels = PixelLoss(
        "softmax",
        fit_target(head, target, labels=True),
        None,
        options["ignore_index"],
        on=None if weight is None else weight.unsqueeze(1),
        smoothing=float(options["label_smoothing"]),
    )
    return Stage(pixels, head, _CHECK, Reduction(is_sum=True))


def _fits(weight: Tensor, head: Tensor) -> bool:
    wanted = head.shape[1:2], sum_dtype(head), head.device, False
    return isinstance(weight, Tensor) and (weight.shape, weight.dtype, weight.device, weight.requires_grad) == wanted


stand_ins.append(_stand_in)
