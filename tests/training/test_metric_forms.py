import monai.metrics as M
import pytest
import torch
from monai.losses import DiceCELoss, FocalLoss
from sklearn.metrics import f1_score, jaccard_score, roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassJaccardIndex
from torchmetrics.segmentation import DiceScore

from deepsup import DeepSupervisionLoss, DeepSupervisionModule
from deepsup.losses import DiceBCE, DiceCE
from tests.ranks import on_ranks
from tests.toys import trainer

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
LOGITS = torch.randn(5, 3, 6, 6, generator=torch.Generator().manual_seed(0))
LABELS = (LOGITS + torch.randn(5, 3, 6, 6, generator=torch.Generator().manual_seed(1))).argmax(1, keepdim=True)


def one_hot(labels):
    return F.one_hot(labels[:, 0], 3).movedim(-1, 1).float()


def score(metrics, loss, *columns):
    module = DeepSupervisionModule(DeepSupervisionLoss(loss), nn.Identity(), metrics=metrics)
    return trainer().validate(module, DataLoader(list(zip(*columns, strict=True)), 2), verbose=False)[0]


def monais():
    return {
        "dice": M.DiceMetric(include_background=False),
        "iou": M.MeanIoU(),
        "hd": M.HausdorffDistanceMetric(percentile=95),
        "f1": M.ConfusionMatrixMetric(metric_name="f1 score"),
    }


def with_monais(labels):
    return score(monais(), DiceCELoss(to_onehot_y=labels.shape[1] == 1, softmax=True), LOGITS, labels)


@pytest.mark.parametrize(("labels", "ranks"), [(LABELS, 1), (one_hot(LABELS), 1), (LABELS.float(), 2)])
def test_monais_metrics_give_what_they_give_in_a_loop(labels, ranks):
    expected = {}
    for name, metric in monais().items():
        metric(one_hot(LOGITS.argmax(1, keepdim=True)), one_hot(LABELS))
        expected[f"val/{name}"] = float(metric.aggregate()[0])
    for found in [with_monais(labels)] if ranks == 1 else on_ranks(ranks, with_monais, labels):
        assert {tag: found[tag] for tag in expected} == pytest.approx(expected)


def test_monais_dice_follows_the_losses_sigmoid_and_void_label():
    masks = one_hot(LABELS)
    found = score(M.DiceMetric(), DiceBCE(), LOGITS, masks)["val/DiceMetric"]
    pairs = zip(masks.flatten(0, 1), LOGITS.flatten(0, 1) > 0, strict=True)
    assert found == pytest.approx(sum(f1_score(a.flatten(), b.flatten()) for a, b in pairs) / 15)

    void = LABELS.clone()
    void[:, :, :2] = 255
    found = score(M.DiceMetric(), DiceCE(ignore_index=255), LOGITS, void)["val/DiceMetric"]
    pairs = zip(LABELS[:, 0, 2:], LOGITS.argmax(1)[:, 2:], strict=True)
    assert found == pytest.approx(sum(f1_score(a.flatten(), b.flatten(), average="macro") for a, b in pairs) / 5)


def test_monais_area_under_the_curve_gets_probabilities():
    logits, labels = LOGITS.movedim(1, -1).flatten(0, 2)[:40], LABELS.flatten()[:40]
    found = score({"auc": M.ROCAUCMetric()}, nn.CrossEntropyLoss(), logits, labels)["val/auc"]
    assert found == pytest.approx(roc_auc_score(labels, logits.softmax(1), multi_class="ovr"))


@pytest.mark.parametrize("labels", [LABELS[:, 0], LABELS, LABELS.float(), one_hot(LABELS)])
def test_torchmetrics_take_labels_as_the_losses_do(labels):
    truth, predicted = LABELS.flatten(), LOGITS.argmax(1).flatten()
    found = score({"m": MulticlassJaccardIndex(3)}, DiceCE(), LOGITS, labels)["val/m"]
    assert found == pytest.approx(jaccard_score(truth, predicted, average="macro"))
    found = score({"m": DiceScore(3, average="macro", aggregation_level="global")}, DiceCE(), LOGITS, labels)["val/m"]
    assert found == pytest.approx(f1_score(truth, predicted, average="macro"))


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_batch_may_carry_names_and_numbers(as_dict):
    def fitted(*further):
        torch.manual_seed(0)
        samples = list(zip(LOGITS, LABELS, *further, strict=True))
        keys = ("image", "label", "name", "index")
        loader = DataLoader([dict(zip(keys, each, strict=False)) for each in samples] if as_dict else samples, 2)
        criterion, fitter = DeepSupervisionLoss(DiceCE()), trainer()
        fitter.fit(DeepSupervisionModule(criterion, nn.Conv2d(3, 3, 1), metrics=M.DiceMetric()), loader, loader)
        return fitter.callback_metrics

    assert fitted(list("abcde"), range(5)) == fitted()


def stated(metric, loss, change, *columns):
    class Own(DeepSupervisionModule):
        def metric_inputs(self, head, target, batch):
            return change(head), target

    module = Own(DeepSupervisionLoss(loss), nn.Identity(), metrics={"m": metric})
    return trainer().validate(module, DataLoader(list(zip(*columns, strict=True)), 2), verbose=False)[0]["val/m"]


@pytest.mark.parametrize(
    ("metric", "change"),
    [
        (M.DiceMetric, lambda head: head.softmax(1)),
        (M.DiceMetric, lambda head: one_hot(head.argmax(1, keepdim=True))),
        (lambda: M.DiceMetric(num_classes=3), lambda head: head.argmax(1, keepdim=True)),
        (lambda: DiceScore(3, average="macro", input_format="index"), lambda head: head.argmax(1)),
        (lambda: DiceScore(3, average="macro"), lambda head: head.softmax(1)),
    ],
)
def test_a_head_that_metric_inputs_has_changed_leaves_void_pixels_out_too(metric, change):
    void = LABELS.clone()
    void[:2, :, :3] = 255
    pairs = zip(void.flatten(1), LOGITS.argmax(1).flatten(1), strict=True)
    expected = sum(f1_score(a[a != 255], b[a != 255], average="macro") for a, b in pairs) / 5
    assert stated(metric(), DiceCE(ignore_index=255), change, LOGITS, void) == pytest.approx(expected)


def test_one_channel_is_thresholded_and_is_the_second_of_two_classes():
    logits, masks = LOGITS[:, :1], (LABELS == 0).float()
    pairs = list(zip(masks.flatten(1), logits.flatten(1) > 0, strict=True))
    found = stated(DiceScore(1, average="macro"), lambda head, _: head.mean(), torch.sigmoid, logits, masks)
    assert found == pytest.approx(sum(f1_score(*pair) for pair in pairs) / 5)
    found = score({"m": DiceScore(2, average="macro", input_format="index")}, DiceBCE(), logits, masks)["val/m"]
    assert found == pytest.approx(sum(f1_score(*pair, average="macro") for pair in pairs) / 5)


def test_monais_focal_loss_shows_its_softmax():
    found = score(monais(), FocalLoss(use_softmax=True), LOGITS, one_hot(LABELS))
    assert found["val/dice"] == pytest.approx(with_monais(LABELS)["val/dice"])
