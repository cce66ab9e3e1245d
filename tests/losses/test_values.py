"""Values and gradients, against the formulas, MONAI, nnU-Net and torch."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from deepsup.losses import BalancedBCE, DiceBCE, DiceCE
from deepsup.losses._kernels import _tiles as _kernel
from tests.losses.formulas import (
    KINDS,
    any_problem,
    assert_same,
    by_formula,
    every_kind,
    picker,
    problem,
    value_and_gradient,
)


@every_kind
@settings(max_examples=50)
@given(data=st.data())
def test_any_options_layout_and_mask_equal_the_formula(kind, data):
    pick = picker(data)
    loss, head, target, mask = any_problem(kind, pick, pick((7,), (9, 16), (13, 11), (3, 5, 6), (1, 1)))
    expected = value_and_gradient(partial(by_formula, loss), head.double(), target, mask)
    with mock.patch.multiple(_kernel, _CPU_TILE=pick(2**19, 300, 50), _CPU_SMALL=pick(0, 2**15)):
        assert_same(value_and_gradient(loss, head.double(), target, mask), expected, 1e-7)
    gradient, value = torch.func.grad_and_value(loss)(head.double(), target, mask)
    assert_same((value, gradient), expected, 1e-7)


@pytest.mark.parametrize("kind", ["few classes", "many classes", "soft classes", "one region"])
@pytest.mark.parametrize("size", [(9,), (12, 10), (6, 5, 4)])
@pytest.mark.parametrize(
    ("background", "batch", "weighted"), [(True, False, False), (False, True, True), (True, False, True)]
)
@pytest.mark.filterwarnings("ignore:single channel prediction")
def test_equal_to_monai(kind, size, background, batch, weighted):
    monai = pytest.importorskip("monai.losses")
    weight = torch.rand(KINDS[kind][1]) + 0.5 if weighted else None
    options = {"include_background": background, "batch_dice": batch, "class_weight": weight}
    loss, head, target = problem(kind, 3, size, dice_weight=0.7, ce_weight=1.2, **options)
    theirs = monai.DiceCELoss(
        include_background=background,
        to_onehot_y=target.shape != head.shape,
        softmax=kind != "one region",
        sigmoid=kind == "one region",
        batch=batch,
        weight=weight,
        lambda_dice=0.7,
        lambda_ce=1.2,
    )
    assert_same(value_and_gradient(loss, head, target), value_and_gradient(theirs, head, target))


@pytest.mark.parametrize("batch_dice", [False, True])
def test_equal_to_nnunet_plus_one(batch_dice):
    nnunet = pytest.importorskip("nnunetv2.training.loss.compound_losses")
    dice = {"batch_dice": batch_dice, "smooth": 1e-5, "ddp": False}
    lean = nnunet.MemoryEfficientSoftDiceLoss

    loss, head, labels = problem("many classes", include_background=False, batch_dice=batch_dice, ignore_index=14)
    labels[..., 0] = 14
    theirs = nnunet.DC_and_CE_loss(dice | {"do_bg": False}, {}, ignore_label=14, dice_class=lean)
    assert_same(value_and_gradient(loss, head, labels), value_and_gradient(lambda z: theirs(z, labels) + 1, head))

    loss, head, _ = problem("regions", batch_dice=batch_dice, ce_weight=3)
    regions = torch.rand(2, 4, 5, 4) > 0.6  # the last channel marks ignored pixels
    theirs = nnunet.DC_and_BCE_loss({}, dice | {"do_bg": True}, use_ignore_label=True)
    assert_same(
        value_and_gradient(loss, head, regions[:, :-1], ~regions[:, -1:]),
        value_and_gradient(lambda z: theirs(z, regions) + 1, head),
    )


@pytest.mark.parametrize("kind", ["few classes", "many classes"])
def test_half_the_pixels_ignored_gives_torchs_mean_over_the_rest(kind):
    weight = torch.rand(KINDS[kind][1])
    loss, head, labels = problem(kind, dice_weight=0, ignore_index=255, class_weight=weight)
    labels[..., :2] = 255
    expected = value_and_gradient(F.cross_entropy, head, labels[:, 0], weight, ignore_index=255)
    assert_same(value_and_gradient(loss, head, labels), expected)


@every_kind
@pytest.mark.parametrize("how", ["mask", "ignore_index", "no samples"])
def test_nothing_counted_gives_zero_and_a_zero_gradient(kind, how):
    options = {"smooth": 0} if KINDS[kind][0] in (DiceCE, DiceBCE) else {}
    loss, head, target = problem(kind, batch=0 if how == "no samples" else 2, **options)
    mask = None
    if how == "ignore_index":
        loss.ignore_index, target = 255, torch.full_like(target, 255)
    if how == "mask" or kind == "heatmaps":
        mask, target = torch.zeros(head[:, 0].shape, dtype=torch.bool), target * torch.nan
    value, gradient = value_and_gradient(loss, head, target, mask)
    assert value == 0
    assert torch.equal(gradient, torch.zeros_like(head))


@every_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_large_half_precision_head_equals_float32(kind, dtype):
    loss, head, target = problem(kind, 1, (512, 512) if kind != "many classes" else (512, 160), dtype)
    with torch.autocast("cpu", dtype):
        value, gradient = value_and_gradient(lambda z: loss(z, target) * 2**10, head)
    expected, expected_gradient = value_and_gradient(lambda z: loss(z, target) * 2**10, head.float())
    assert value.dtype == torch.float32
    assert value == expected
    assert torch.equal(gradient, expected_gradient.to(dtype))


@pytest.mark.parametrize("kind", ["few classes", "many classes"])
def test_float32_sums_stay_exact_where_one_class_fills_the_image(kind):
    loss, head, labels = problem(kind, 1, (400, 400), ce_weight=0, smooth=1e4)
    head, labels = torch.zeros_like(head), torch.zeros_like(labels)
    head[:, 0] = 4.2
    assert_same([loss(head, labels)], [by_formula(loss, head, labels)])


@every_kind
def test_logits_of_ten_thousand(kind):
    loss, head, target = problem(kind)
    head = head.sign() * 1e4
    assert_same(value_and_gradient(loss, head, target), value_and_gradient(partial(by_formula, loss), head, target))


@pytest.mark.parametrize("kind", ["few classes", "many classes"])
def test_an_absent_class_may_be_ruled_out_with_minus_infinity(kind):
    loss, head, labels = problem(kind, ignore_index=0)
    ruled_out = (head.index_fill(1, torch.tensor([0]), low) for low in (-torch.inf, -1e4))
    assert_same(*(value_and_gradient(loss, z, labels) for z in ruled_out))


@every_kind
def test_a_nan_in_the_head_shows_in_the_loss(kind):
    loss, head, target = problem(kind)
    head.detach()[0, 0, 0, 0] = torch.nan
    assert loss(head, target).isnan()


def test_huge_right_logits_do_not_drown_a_small_loss():
    edges = (torch.rand(1, 1, 8, 8) > 0.8).float()
    head = 2e4 * edges - 1e4
    head[0, 0, 0, 0] = 0
    assert_same([BalancedBCE()(head, edges)], [by_formula(BalancedBCE(), head, edges)])


def test_unlabelled_keypoints_are_left_out_of_the_mean():
    loss, head, target = problem("heatmaps")
    labelled = torch.tensor([[True, False, True], [False, False, True]])
    target[~labelled] = torch.nan
    assert_same(
        value_and_gradient(loss, head, target, labelled[..., None, None]),
        value_and_gradient(lambda z: F.mse_loss(z[labelled], target[labelled]), head),
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("loss", "channels"), [(DiceCE, 2), (DiceCE, 300), (DiceBCE, 1), (BalancedBCE, 1)])
def test_labels_of_any_dtype(loss, channels, dtype):
    head, labels = torch.randn(2, channels, 6), torch.randint(2, (2, 6))
    assert loss(ignore_index=-255)(head, labels.to(dtype)) == loss()(head, labels)
