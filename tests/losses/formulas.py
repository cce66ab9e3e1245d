"""The obvious formulas, in float64, and small problems that reach every kernel."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from deepsup import DeepSupervisionLoss
from deepsup.losses import BalancedBCE, DiceBCE, DiceCE, HeatmapMSE


def by_formula(loss, head, target, mask=None):
    z = head.double()
    t = (target if target.ndim == z.ndim else target.unsqueeze(1)).double()
    w = torch.ones_like(z)
    if mask is not None:
        w = w * (mask if mask.ndim == z.ndim else mask.unsqueeze(1))
    if loss.ignore_index is not None:
        w = w * (t != loss.ignore_index)
    labels = t.shape != z.shape
    if labels:
        t = torch.cat([t == label for label in range(z.shape[1])], 1).double()
    t = torch.where(w > 0, t, 0)
    z, t, w = (x.reshape(*x.shape[:2], -1) for x in (z, t, w))

    if isinstance(loss, HeatmapMSE):
        return _ratio((w * (z - t) ** 2).sum(), w.sum())
    if isinstance(loss, BalancedBCE):
        total = 0
        for zi, ti, wi in zip(z, t, w, strict=True):
            beta = _ratio((wi * (1 - ti)).sum(), wi.sum())
            total -= (wi * (beta * ti * F.logsigmoid(zi) + (1 - beta) * (1 - ti) * F.logsigmoid(-zi))).sum()
        return _ratio(total, w.sum())

    k = (torch.ones(z.shape[1]) if loss.class_weight is None else loss.class_weight).double()[:, None]
    if isinstance(loss, DiceCE):
        p = z.softmax(1)
        entropy = _ratio(-(w * k * t * z.log_softmax(1)).sum(), (w * k * t).sum() if labels else w.mean(1).sum())
    else:
        p = z.sigmoid()
        entropy = _ratio((w * F.binary_cross_entropy_with_logits(z, t, pos_weight=k, reduction="none")).sum(), w.sum())
    axes = (0, 2) if loss.batch_dice else (2,)
    overlap, size = (w * p * t).sum(axes, keepdim=True), (w * (p + t)).sum(axes, keepdim=True)
    dice = 1 - (2 * overlap + loss.smooth) / (size + loss.smooth)
    if not loss.include_background and z.shape[1] > 1:
        dice, k = dice[:, 1:], k[1:]
    dice = dice * k if len(k) > 1 else dice
    dice = dice if loss.batch_dice else dice[w.sum((1, 2)) > 0]
    return loss.dice_weight * _ratio(dice.sum(), dice.numel()) + loss.ce_weight * entropy


def _ratio(total, count):
    return total / count if count > 0 else total * 0


def value_and_gradient(function, head, *args, **kwargs):
    head = head.detach().requires_grad_()
    value = function(head, *args, **kwargs)
    return value.detach(), torch.autograd.grad(value, head)[0]


def assert_same(got, expected, tolerance=1e-5):
    """Values and gradients agree, relative to the largest entry: gradients of a mean are tiny."""
    for ours, theirs in zip(got, expected, strict=True):
        scale = max(theirs.abs().max().item(), 1e-9)
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance * scale)


KINDS = {
    "few classes": (DiceCE, 3),
    "many classes": (DiceCE, 14),
    "soft classes": (DiceCE, 4),
    "one region": (DiceBCE, 1),
    "regions": (DiceBCE, 3),
    "edges": (BalancedBCE, 1),
    "heatmaps": (HeatmapMSE, 3),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def problem(kind, batch=2, size=(5, 4), dtype=torch.float32, channels=None, **options):
    """A loss, a head that needs a gradient, and a target."""
    loss, channels = KINDS[kind][0], channels or KINDS[kind][1]
    shape = batch, channels, *size
    if kind in ("few classes", "many classes"):
        target = torch.randint(channels, (batch, 1, *size))
    elif kind == "soft classes":
        target = torch.randn(shape).softmax(1)
    else:
        target = torch.rand(shape) if kind in ("regions", "heatmaps") else (torch.rand(shape) > 0.7).float()
    return loss(**options), (2 * torch.randn(shape)).to(dtype).requires_grad_(), target


def picker(data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    return lambda *choices: data.draw(st.sampled_from(choices))


def any_problem(kind, pick, size, channels=None):
    """A loss with any options, a head in either layout, a target of any dtype, and any mask."""
    loss, channels = KINDS[kind][0], channels or KINDS[kind][1]
    options = {} if loss is HeatmapMSE else {"ignore_index": pick(None, 255, -1)}
    if loss in (DiceCE, DiceBCE):
        weights = pick((1, 1), (0.3, 2.5), (1, 0), (0, 2.5))
        options |= {
            "include_background": pick(True, False),
            "batch_dice": pick(False, True),
            "smooth": pick(1e-5, 1.0),
            "dice_weight": weights[0],
            "ce_weight": weights[1],
            "class_weight": pick(None, torch.rand(channels) + 0.1),
        }
    loss, head, target = problem(kind, pick(1, 3), size, channels=channels, **options)
    if loss.ignore_index is not None:
        target[torch.rand(target.shape) < 0.3] = loss.ignore_index
    if target.shape[1] == 1:
        target = pick(target, target[:, 0]).to(pick(torch.int64, torch.int16, torch.float32, torch.float16))
    mask = torch.rand([pick(length, 1) for length in head.shape])
    mask = pick(None, mask > 0.3, mask * (mask > 0.3), torch.rand(head[:, 0].shape) > 0.3)
    return loss, pick(head, channels_last(head)), target, mask


def channels_last(head):
    return head.movedim(1, -1).contiguous().movedim(-1, 1)


SIZES = [
    ((3, 4), (12, 16)),
    ((5, 3), (13, 11)),
    ((1, 2), (9, 17)),
    ((4, 6), (4, 9)),
    ((9, 4), (4, 7)),
    ((5,), (17,)),
    ((2, 3, 2), (5, 6, 4)),
    ((3, 2, 2), (3, 7, 4)),
]
"""A head's size and its target's: whole ratios and others, an axis that stays, and one that shrinks."""


def enlarged(head, size):
    return F.interpolate(head, size, mode=("linear", "bilinear", "trilinear")[len(size) - 1])


def enlarging(loss, target, mask=None):
    """The loss of a head under ``rescale="output"``."""
    criterion = DeepSupervisionLoss(loss, rescale="output", target="target", mask=None if mask is None else "mask")
    return lambda head: criterion([head], {"target": target, "mask": mask})
