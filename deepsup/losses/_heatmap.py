from torch import Tensor

from deepsup.losses._loss import DenseLoss, divisor, over_ranks
from deepsup.losses._targets import counted, drop_uncounted, fit_mask, fit_target, flat, sum_dtype


class HeatmapMSE(DenseLoss[tuple[Tensor, Tensor | None]]):
    rescale = "area"

    def __init__(self) -> None:
        super().__init__(None)

    def _prepare(self, head, target, mask):
        target = fit_target(head, target).to(sum_dtype(head))
        return drop_uncounted(target, fit_mask(head, mask, self._check), None, target.dtype)

    def _score(self, head, prepared):
        target, weight = prepared
        errors = (flat(head).to(target.dtype) - target).square()
        total = (errors if weight is None else errors * weight).sum()
        total, count = over_ranks(head, total, counted(target, weight).sum())
        return total / divisor(count)
