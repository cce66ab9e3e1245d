import torch
import torch.nn.functional as F

from deepsup.losses._loss import DenseLoss, divisor, over_ranks
from deepsup.losses._targets import drop_uncounted, fit_mask, fit_target, flat, sum_dtype


class _Dice(DenseLoss):
    rescale = "nearest"

    def __init__(self, include_background=True, batch_dice=False, ignore_index=None, smooth=1e-5, dice_weight=1, ce_weight=1, class_weight=None):
        super().__init__(ignore_index)
        self.include_background, self.batch_dice, self.smooth = include_background, batch_dice, smooth
        self.dice_weight, self.ce_weight = dice_weight, ce_weight
        self.register_buffer("class_weight", None if class_weight is None else torch.as_tensor(class_weight), persistent=False)

    def _prepare(self, head, target, mask):
        dtype, classes = sum_dtype(head), head.shape[1]
        target = fit_target(head, target, labels=isinstance(self, DiceCE))
        target, weight = drop_uncounted(target, fit_mask(head, mask, self._check), self.ignore_index, dtype)
        hard = target.shape[1] != classes
        self._check(target, 0, classes - 1 if hard else 1, f"Labels lie in 0..{classes - 1}.", whole=hard)
        if hard:
            target = target == torch.arange(classes, device=head.device).view(-1, 1)
        target = target.to(dtype)
        return target, (target.new_ones(()) if weight is None else weight).expand_as(target), hard

    def _score(self, head, prepared):
        t, w, hard = prepared
        z = flat(head).to(t.dtype)
        cw = t.new_ones(t.shape[1]) if self.class_weight is None else self.class_weight.to(t)
        on = t * w * cw[:, None]
        if isinstance(self, DiceCE):
            p, ce = z.softmax(1), -(on * z.log_softmax(1)).sum()
            count = on.sum() if hard else w.sum() / t.shape[1]
        else:
            p, ce, count = z.sigmoid(), -(on * F.logsigmoid(z) + w * (1 - t) * F.logsigmoid(-z)).sum(), w.sum()
        overlap, size = (p * t * w).sum(2), ((p + t) * w).sum(2)
        if self.batch_dice:
            overlap, size = over_ranks(head, overlap.sum(0, keepdim=True), size.sum(0, keepdim=True))
        dice = (size - 2 * overlap) / divisor(size + self.smooth) * cw
        dice = dice if self.include_background or t.shape[1] == 1 else dice[:, 1:]
        if self.batch_dice:
            (ce, count), dice = over_ranks(head, ce, count), dice.mean()
        else:
            ce, count, dice, n = over_ranks(head, ce, count, dice.sum(), ce.new_full((), dice.numel()))
            dice = dice / n
        return self.dice_weight * dice + self.ce_weight * ce / divisor(count)


class DiceCE(_Dice):
    pass


class DiceBCE(_Dice):
    pass
