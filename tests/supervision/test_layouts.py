"""``class_dim``, ``align_corners``, and masks for torch's losses, each against the formula in plain torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError
from torchmetrics.classification import MulticlassAccuracy

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, SampleGradients, SupervisionError
from deepsup.losses import DiceCE, HeatmapMSE
from tests.toys import gradient_of, trainer

GENERATOR = torch.Generator().manual_seed(0)
X, VALUES = torch.randn(2, 4, 3, 8, 8, generator=GENERATOR)
LABELS = torch.randint(3, (4, 8, 8), generator=GENERATOR)
MASK = torch.rand(4, 8, 8, generator=GENERATOR) < torch.tensor([0.9, 0.5, 0.2, 0.7]).view(4, 1, 1)


class Net(nn.Module):
    """Heads at half and quarter size."""

    def __init__(self, last=False):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.convs = last, nn.ModuleList(nn.Conv2d(3, 3, size, size) for size in (2, 4))

    def forward(self, x):
        return [conv(x).movedim(1, -1) if self.last else conv(x) for conv in self.convs]


def enlarged(head):
    return F.interpolate(head, 8, mode="bilinear", align_corners=True)


def shrunk(target, head):
    return F.interpolate(target, head.shape[2:], mode="bilinear", align_corners=True)


def sampled(values, head):
    step = 8 // head.shape[-1]
    return values[..., step // 2 :: step, step // 2 :: step]


def masked_mean(values, mask):
    mask = mask.expand_as(values)
    return values[mask].mean()


CASES = {
    "labels last": (
        {"loss": nn.CrossEntropyLoss(), "class_dim": -1},
        LABELS,
        lambda head: F.cross_entropy(head, sampled(LABELS, head)),
    ),
    "labels last, enlarged": (
        {"loss": nn.CrossEntropyLoss(), "class_dim": -1, "rescale": "output"},
        LABELS,
        lambda head: F.cross_entropy(F.interpolate(head, 8, mode="bilinear"), LABELS),
    ),
    "Dice last": ({"loss": DiceCE(), "class_dim": -1}, LABELS, lambda head: DiceCE()(head, sampled(LABELS, head))),
    "values last": (
        {"loss": F.l1_loss, "class_dim": -1, "rescale": "area"},
        VALUES.movedim(1, -1),
        lambda head: F.l1_loss(head, F.adaptive_avg_pool2d(VALUES, head.shape[2:])),
    ),
    "aligned head": (
        {"loss": nn.CrossEntropyLoss(), "rescale": "output", "align_corners": True},
        LABELS,
        lambda head: F.cross_entropy(enlarged(head), LABELS),
    ),
    "aligned head, Dice": (
        {"loss": DiceCE(), "rescale": "output", "align_corners": True},
        LABELS,
        lambda head: DiceCE()(enlarged(head), LABELS),
    ),
    "aligned target": (
        {"loss": HeatmapMSE(), "rescale": "linear", "align_corners": True},
        VALUES,
        lambda head: HeatmapMSE()(head, shrunk(VALUES, head)),
    ),
    "masked values": (
        {"loss": nn.SmoothL1Loss(), "mask": "m"},
        VALUES.masked_fill(~MASK[:, None], torch.nan),
        lambda head: masked_mean(
            F.smooth_l1_loss(head, sampled(VALUES, head), reduction="none"), sampled(MASK, head)[:, None]
        ),
    ),
    "masked, last, aligned": (
        {"loss": F.mse_loss, "mask": "m", "class_dim": -1, "rescale": "output", "align_corners": True},
        VALUES.movedim(1, -1),
        lambda head: masked_mean((enlarged(head) - VALUES).square(), MASK[:, None]),
    ),
    "masked labels": (
        {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])), "mask": "m", "rescale": "output"},
        LABELS.masked_fill(~MASK, 77),
        lambda head: F.cross_entropy(
            F.interpolate(head, 8, mode="bilinear"), LABELS.masked_fill(~MASK, -100), torch.tensor([1.0, 2, 3])
        ),
    ),
}


def set_up(case):
    options, target, formula = CASES[case]
    options = dict(options)
    criterion, model = DeepSupervisionLoss(options.pop("loss"), target="y", **options), Net("class_dim" in options)
    expected = sum(formula(conv(X)) for conv in model.convs)
    return criterion, model, {"y": target, "m": MASK}, expected


@pytest.mark.parametrize("case", CASES)
def test_loss_gradient_and_samples_follow_the_formula(case):
    criterion, model, targets, expected = set_up(case)
    gradient = gradient_of(expected, model.parameters())
    for _ in range(2):
        total = criterion(model(X), targets)
        assert_close((total, gradient_of(total, model.parameters())), (expected, gradient))
    with SampleGradients(model, criterion) as samples:
        samples.backward(criterion(model(X), targets))
    assert_close(samples.losses.mean(), expected.detach())
    assert_close(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]), gradient)


@pytest.mark.parametrize("case", CASES)
def test_validation_in_uneven_batches_is_that_of_the_whole(case):
    criterion, model, targets, expected = set_up(case)
    head = model.convs[0](X).detach()
    head = enlarged(head) if criterion.align_corners else F.interpolate(head, 8, mode="bilinear")
    counted = MASK if criterion.mask else torch.ones_like(MASK)
    if targets["y"].is_floating_point():
        metric, score = MeanAbsoluteError(), masked_mean((head - VALUES).abs(), counted[:, None])
    else:
        metric, score = MulticlassAccuracy(3, average="micro"), masked_mean((head.argmax(1) == LABELS).float(), counted)
    data = DataLoader([{"image": X[i], "y": targets["y"][i], "m": MASK[i]} for i in range(4)], 3)
    module = DeepSupervisionModule(criterion, model, metrics={"score": metric})
    (found,) = trainer().validate(module, data, verbose=False)
    assert (found["val/loss"], found["val/score"]) == pytest.approx((expected.item(), score.item()), rel=1e-5)


def test_the_finest_head_goes_by_its_pixels_and_a_prediction_keeps_its_layout():
    criterion = DeepSupervisionLoss(lambda head, _: head.sum(), class_dim=-1, weights="halving")
    heads = {"wide": torch.zeros(1, 2, 50, requires_grad=True), "long": torch.zeros(1, 9, 3, requires_grad=True)}
    assert criterion.breakdown(heads).weights == {"wide": 0.5, "long": 1}
    module = DeepSupervisionModule(DeepSupervisionLoss(F.cross_entropy, class_dim=-1), Net(last=True))
    assert_close(module.predict_step((X, LABELS)), module(X)[0])


def test_validation_takes_sequences_of_another_length():
    criterion, labels = DeepSupervisionLoss(F.cross_entropy, class_dim=-1), torch.zeros(2, 7, dtype=torch.long)
    criterion(torch.zeros(2, 5, 4, requires_grad=True), labels[:, :5])
    assert_close(criterion(torch.zeros(2, 7, 4), labels), torch.tensor(4.0).log())


def test_a_mask_of_weights_gives_the_weighted_mean_and_an_empty_one_0():
    criterion, head = DeepSupervisionLoss(F.l1_loss, target=0, mask=1), torch.tensor([[1.0], [4.0]], requires_grad=True)
    assert criterion(head, (torch.zeros(2, 1), torch.tensor([2.0, 1.0]))) == 2
    assert criterion(head, (torch.zeros(2, 1), torch.zeros(2))) == 0


def test_mistakes_name_the_fix():
    with pytest.raises(SupervisionError, match="class_dim must be 1, or -1"):
        DeepSupervisionLoss(F.l1_loss, class_dim=2)
    with pytest.raises(SupervisionError, match=r"needs a mask of shape \(2, 5, 3\).*class_dim=-1"):
        DeepSupervisionLoss(F.l1_loss, target=0, mask=1)(torch.ones(2, 5, 3), (torch.ones(2, 5, 3), torch.ones(2, 5)))
