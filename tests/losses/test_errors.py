import pytest
import torch

from deepsup.losses import BalancedBCE, DiceBCE, DiceCE, HeatmapMSE
from deepsup.supervision._errors import SupervisionError


@pytest.mark.parametrize("classes", [3, 19])
@pytest.mark.parametrize(
    ("label", "dtype"),
    [
        (255, torch.uint8),
        (-1, torch.int64),
        (2**24 + 1, torch.int64),
        (1.5, torch.float32),
        (torch.nan, torch.half),
    ],
)
def test_a_bad_label_is_shown_with_the_range(classes, label, dtype):
    labels = torch.tensor([[0, label, 2]], dtype=dtype)
    with pytest.raises(SupervisionError, match=rf"value {label}\. .* 0\.\.{classes - 1}, .*ignore_index"):
        DiceCE(ignore_index=-257)(torch.zeros(1, classes, 3), labels)


def test_the_last_class_is_the_limit():
    head = torch.zeros(1, 3, 1)
    assert DiceCE()(head, torch.tensor([[2]])).isfinite()
    with pytest.raises(SupervisionError, match="value 3"):
        DiceCE()(head, torch.tensor([[3]]))


@pytest.mark.parametrize("loss", [DiceCE(), DiceBCE(), BalancedBCE()])
def test_a_map_of_0_and_255(loss):
    with pytest.raises(SupervisionError, match=r"value 255\. .*by 255"):
        loss(torch.zeros(1, 2, 2), torch.tensor([[[0, 255], [255, 0]]], dtype=torch.uint8))


@pytest.mark.parametrize(
    ("loss", "head", "target", "mask", "message"),
    [
        (DiceCE(), (2, 1, 4, 4), (2, 4, 4), None, "Use DiceBCE"),
        (DiceCE(), (2, 3, 4, 4), (2, 2, 4, 4), None, "as many channels"),
        (DiceCE(), (2, 3, 4, 4), (2, 8, 8), None, r"\(2, 4, 4\), but got \(2, 8, 8\).*rescale"),
        (DiceCE(), (2, 3, 4, 4), (1, 4, 4), None, "batch axis"),
        (DiceCE(), (2, 5, 3, 4, 4), (2, 4, 4), None, "stack_dim"),
        (DiceCE(ignore_index=0), (2, 3, 4), (2, 3, 4), None, "also a probability"),
        (DiceCE(class_weight=[1, 2]), (2, 3, 4), (2, 4), None, "2 values.*3 channels"),
        (DiceBCE(), (2, 3, 4, 4), (2, 1, 4, 4), None, "for a label map, use DiceCE"),
        (BalancedBCE(), (2, 4, 4), (2, 1, 4, 4), None, "unsqueeze"),
        (HeatmapMSE(), (2, 3, 4, 4), (2, 1, 4, 4), None, "as many channels"),
        (HeatmapMSE(), (2, 3, 4, 4), (2, 3, 4, 4), (2, 3), r"\(2, 3, 1, 1\)"),
        (HeatmapMSE(), (2, 4, 4, 4), (2, 4, 4, 4), (2, 4, 1), r"\(2, 4, 1, 1\)"),
        (HeatmapMSE(), (2, 3, 4, 4), (2, 3, 4, 4), (2, 1, 8, 8), r"got \(2, 1, 8, 8\)"),
        (HeatmapMSE(), (2,), (2,), None, r"\(B, C, \*S\)"),
    ],
)
def test_shapes_that_do_not_fit(loss, head, target, mask, message):
    with pytest.raises(SupervisionError, match=message):
        loss(torch.zeros(head), torch.zeros(target), mask=mask and torch.ones(mask))


def test_arguments_of_the_wrong_kind():
    head, labels = torch.zeros(2, 3, 4), torch.zeros(2, 4, dtype=torch.long)
    for arguments, message in [
        (([head], labels), "a list.*DeepSupervisionLoss"),
        ((labels, head), "floating-point.*int64"),
        ((head, {"labels": labels}), r"a dict.*'labels' with target="),
        ((head, labels.to("meta")), "target on meta"),
        ((head, labels, labels - 1), "mask holds the value -1"),
        ((head, labels, labels.numpy()), "mask.*ndarray"),
    ]:
        with pytest.raises(SupervisionError, match=message):
            DiceCE()(*arguments)


@pytest.mark.parametrize(
    "options",
    [
        {"smooth": -1},
        {"ce_weight": float("nan")},
        {"dice_weight": 0, "ce_weight": 0},
        {"class_weight": [1, -1]},
        {"class_weight": [0, 0]},
        {"class_weight": 2.0},
        {"ignore_index": [0, 255]},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(SupervisionError, match=next(iter(options))):
        DiceCE(**options)
