"""What a mask or ``ignore_index`` leaves out has no say in the loss."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from deepsup import DeepSupervisionLoss, SupervisionError, gather, rescale
from deepsup.losses import BalancedBCE, DiceBCE, DiceCE, HeatmapMSE

MODES = ["nearest", "area", "max", "linear", "output", "crop"]
sizes = st.tuples(st.integers(1, 12), st.integers(1, 12))
NESTINGS = [list, lambda heads: dict(zip("abc", heads, strict=False)), lambda heads: {"x": heads[:1], "y": [heads[1:]]}]


def masked_l1(head, target, mask):
    counted = (mask if mask.ndim == head.ndim else mask[:, None]) != 0
    return torch.where(counted, head - target, 0).abs().sum()


@settings(max_examples=500)
@given(
    st.lists(sizes, min_size=1, max_size=3),
    st.sampled_from(NESTINGS),
    st.sampled_from([HeatmapMSE(), DiceBCE(), BalancedBCE(), DiceCE(), DiceCE(ignore_index=9), masked_l1]),
    st.sampled_from(MODES),
    st.sampled_from(
        [(2, 12, 12), (2, 1, 12, 12), (2, 3, 12, 12), (2, 3, 1, 1), (1, 1, 12, 1), (2, 1, 6, 4), (2, 7, 5)]
    ),
    st.sampled_from([0.05, 0.5, 0.9]),
    st.booleans(),
    st.sampled_from([torch.nan, 1e6, 0.0]),
    st.data(),
)
def test_no_masked_value_changes_the_loss(sizes, nest, loss, mode, shape, share, soft, junk, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    heads = [torch.randn(2, 3, *size, requires_grad=True) for size in sizes]
    outputs, mask, target = nest(heads), torch.rand(shape) < share, torch.rand(2, 3, 12, 12)
    counted = mask if mask.ndim == 4 else mask[:, None]
    if any(head.shape[2:] == counted.shape[2:] != (12, 12) for head in heads) or (mode == "output" and shape[-1] == 5):
        return  # a mask of a head's own size is that head's, and one that "output" enlarges grows by rounding
    counted = F.interpolate(counted.float(), (12, 12), mode="nearest-exact").bool()
    if isinstance(loss, DiceCE) and mode not in ("area", "linear"):
        target, counted = torch.randint(3, (2, 1, 12, 12)).float(), counted.any(1, keepdim=True)
        if loss.ignore_index:
            target[torch.rand_like(target) < 0.3] = 9
    criterion = DeepSupervisionLoss(
        loss,
        target=0,
        mask=1,
        rescale=mode,
        weights=data.draw(st.sampled_from(["halving", [1.5] * len(heads)])),
        main=data.draw(st.sampled_from([None, *gather(outputs)])),
        per_sample=data.draw(st.booleans()),
    )
    mask = mask * (0.5 + torch.rand(shape)) if soft else mask
    clean, dirty = (criterion(outputs, (each, mask)) for each in (target, torch.where(counted, target, junk)))
    assert_close(dirty, clean, rtol=0, atol=0)
    assert_close(*(torch.autograd.grad(total, heads) for total in (dirty, clean)), rtol=0, atol=0)


@given(
    sizes, st.sampled_from(MODES), st.sampled_from([DiceBCE, BalancedBCE, DiceCE, nn.CrossEntropyLoss]), st.floats(0, 1)
)
def test_the_number_that_marks_ignored_pixels_changes_nothing(size, mode, kind, share):
    takes_labels = kind in (DiceCE, nn.CrossEntropyLoss)
    mode = "max" if takes_labels and mode in ("area", "linear") else mode
    head, labels = torch.randn(2, 2 if takes_labels else 1, *size), torch.randint(2, (2, 12, 12))
    ignored = torch.rand(2, 12, 12) < share
    totals = [
        DeepSupervisionLoss(kind(ignore_index=mark), rescale=mode)(head, labels.masked_fill(ignored, mark))
        for mark in (-100, 2, 255)
    ]
    assert totals[0] == totals[1] == totals[2]


@given(sizes, st.sampled_from(MODES), st.sampled_from([(16, 16), (8, 8), (5, 7)]), st.booleans())
def test_a_perfect_head_costs_nothing_under_a_sparse_mask(size, mode, mask_size, soft):
    """No filler stands in for a masked value at a pixel that counts."""
    mask = torch.rand(2, 1, *mask_size) < 0.06
    target = 5.0 * F.interpolate(mask.float(), (16, 16), mode="nearest-exact")
    if mask_size != (16, 16) and (size == mask_size or mode == "output"):
        return
    criterion = DeepSupervisionLoss(HeatmapMSE(), target=0, mask=1, rescale=mode)
    assert criterion(torch.full((2, 1, *size), 5.0), (target, mask.float() if soft else mask)) < 1e-9


def test_where_it_cannot_be_known_it_is_refused():
    head, target, mask = torch.zeros(1, 1, 2, 2), torch.ones(1, 1, 4, 4), torch.eye(4).bool()[None, None]
    with pytest.raises(SupervisionError, match=r"\(target, size, mask\)"):
        DeepSupervisionLoss(masked_l1, target=0, mask=1, rescale=F.adaptive_avg_pool2d)(head, (target, mask))

    def knowing(target, size, mask):
        return F.adaptive_max_pool2d(target * mask, size)

    assert DeepSupervisionLoss(masked_l1, target=0, mask=1, rescale=knowing)(head, (target + 9 * ~mask, mask)) == 2
    with pytest.raises(SupervisionError, match="one mask for each head"):
        DeepSupervisionLoss(masked_l1, target=0, mask=1, rescale="given")([head], ([head], mask))


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("functional", [False, True])
def test_a_head_whose_classes_all_weigh_0_counts_0(functional, smoothing):
    options = {"weight": torch.tensor([0.0, 1.0]), "label_smoothing": smoothing}
    loss = partial(F.cross_entropy, **options) if functional else nn.CrossEntropyLoss(**options)
    labels = torch.zeros(1, 4, 4, dtype=torch.long)
    labels[0, 0, 0] = 1
    heads = [torch.randn(1, 2, side, side, requires_grad=True) for side in (4, 2)]
    result = DeepSupervisionLoss(loss).breakdown(heads, labels)
    result.total.backward()
    assert_close(result.total, loss(heads[0], labels))
    assert result.losses["1"] == 0
    assert not heads[1].grad.any()


def test_crop_takes_the_centre_of_target_and_mask():
    target, mask = torch.randn(2, 1, 16, 15), torch.rand(2, 1, 16, 15) > 0.5
    head, centre = torch.randn(2, 1, 12, 12), (..., slice(2, 14), slice(1, 13))
    assert torch.equal(rescale(target, (12, 12), "crop"), target[centre])
    criterion = DeepSupervisionLoss(HeatmapMSE(), target=0, mask=1, rescale="crop")
    assert_close(criterion(head, (target, mask)), (head - target[centre])[mask[centre]].square().mean())
    with pytest.raises(SupervisionError, match="smaller target"):
        criterion(torch.randn(2, 1, 20, 20), (target, mask))


def test_an_ignored_label_that_pooling_cannot_see_is_refused():
    head, target = torch.zeros(1, 1, 2, 2), torch.ones(1, 1, 4, 4).index_fill(2, torch.tensor(0), 9)

    class Wrapping(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = nn.Identity()
            self.part.ignore_index = 9

        def forward(self, head, target):
            return (head - target)[target != 9].abs().mean()

    loss = Wrapping()
    with pytest.raises(SupervisionError, match="ignore_index = 9"):
        DeepSupervisionLoss(loss, rescale="area")(head, target)
    loss.ignore_index = 9
    assert DeepSupervisionLoss(loss, rescale="area")(head, target) == 1
    with pytest.raises(SupervisionError, match="masked or ignored"):
        DeepSupervisionLoss(loss, rescale=F.adaptive_avg_pool2d)(head, target)
    knowing = lambda target, size, mask: F.adaptive_max_pool2d(target * mask, size)  # noqa: E731
    # It is also called at the target's own size, where it turns the ignored quarter to 0.
    assert DeepSupervisionLoss(loss, rescale=knowing)([head, target * 0 + 1], target) == 1 + 0.25


def test_a_mask_that_is_bound_to_a_rescale_callable_stays():
    def pool(target, size, mask=None):
        return F.adaptive_avg_pool2d(target if mask is None else target * mask, size)

    criterion = DeepSupervisionLoss(nn.L1Loss(), rescale=partial(pool, mask=(torch.arange(4) < 2).float()))
    assert criterion(torch.zeros(1, 1, 2, 2), torch.ones(1, 1, 4, 4)) == 0.5


@pytest.mark.parametrize("kind", [DiceCE, DiceBCE])
def test_a_sample_that_is_wholly_ignored_counts_for_nothing(kind):
    head, labels = torch.randn(4, 1 + (kind is DiceCE), 6, 6, requires_grad=True), torch.randint(2, (4, 6, 6))
    labels[2:] = 255
    ours, theirs = kind(ignore_index=255)(head, labels), kind()(head[:2], labels[:2])
    assert_close((ours, torch.autograd.grad(ours, head)), (theirs, torch.autograd.grad(theirs, head)))
