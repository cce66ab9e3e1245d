import torch.nn.functional as F

from deepsup.losses._loss import DenseLoss, divisor, over_ranks
from deepsup.losses._targets import counted, drop_uncounted, fit_mask, fit_target, flat, sum_dtype


class BalancedBCE(DenseLoss):
    rescale = "max"

    def __init__(self, ignore_index: int | None = None) -> None:
        super().__init__(ignore_index)

    def _prepare(self, head, target, mask):
        dtype = sum_dtype(head)
        target, weight = drop_uncounted(
            fit_target(head, target), fit_mask(head, mask, self._check), self.ignore_index, dtype
        )
        self._check(target, 0, 1, "Targets lie in 0..1. Divide a 0/255 map by 255, or set ignore_index.")
        target = target.to(dtype)
        count = counted(target, weight)
        on = target if weight is None else target * weight
        off = (1 if weight is None else weight) - on
        share = (on.sum((1, 2)) / divisor(count)).view(-1, 1, 1)
        return on * (1 - share), off * share, count.sum()

    def _score(self, head, prepared):
        on, off, count = prepared
        z = flat(head).to(on.dtype)
        total, count = over_ranks(head, -(on * F.logsigmoid(z) + off * F.logsigmoid(-z)).sum(), count)
        return total / divisor(count)
