import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.metrics import f1_score, jaccard_score
from torch import nn
from torch.nn import functional as F

from deepsup import DeepSupervisionLoss
from deepsup.losses import DiceBCE, DiceCE
from deepsup.recipes.segmentation import SegmentationData, SegmentationModule
from tests.ranks import on_ranks
from tests.recipes.segmentation.layouts import classes, load, save
from tests.toys import trainer

NAMES = ["road", "a/b {c}", "sky", "never seen"]


def network():
    """Of half the input's size. It never predicts the last class."""
    torch.manual_seed(1)
    layer = nn.Conv2d(3, 4, 2, stride=2)
    layer.weight.data *= 9
    layer.bias.data = torch.tensor([0.0, 0, 0, -99])
    return layer


def scores(root):
    data = SegmentationData(val_root=root, patch_size=(8, 8), ignore_index=255, class_names=NAMES, mean=0.4, std=0.3)
    module = SegmentationModule(DeepSupervisionLoss(DiceCE(ignore_index=255)), network(), ignore_index=255)
    return trainer().validate(module, data, verbose=False)[0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_class_scores_equal_scikit_learns_on_the_same_pixels(tmp_path, ranks):
    truth, predicted = [], []
    for seed in range(5):  # which two ranks can't share evenly
        labels = classes(seed, (8 + 2 * seed, 12))
        image = torch.from_numpy(load(save(tmp_path / f"images/{seed}.png", labels * 100)) / 255).float()
        labels[: seed + 1] = 255
        save(tmp_path / f"labels/{seed}.png", labels)
        logits = F.interpolate(network()((image.expand(1, 3, -1, -1) - 0.4) / 0.3), labels.shape, mode="bilinear")
        truth += labels[labels != 255].tolist()
        predicted += logits.argmax(1)[0].numpy()[labels != 255].tolist()
    expected = {"val/miou": jaccard_score(truth, predicted, average="macro")}
    for tag, score in (("iou", jaccard_score), ("dice", f1_score)):
        expected |= {f"val/class_{tag}/{NAMES[i]}": v for i, v in enumerate(score(truth, predicted, average=None))}
    assert len(set(predicted)) == 3
    for found in [scores(tmp_path)] if ranks == 1 else on_ranks(ranks, scores, tmp_path):
        assert {tag: v for tag, v in found.items() if "iou" in tag or "class" in tag} == pytest.approx(expected)


class Threshold(nn.Module):
    def __init__(self, gives):
        super().__init__()
        self.gives = gives

    def forward(self, images):
        logits = 20 * (images[:, :1] - 0.5)
        return {"logits": logits, "probabilities": logits.sigmoid(), "two": torch.cat([-logits, logits], 1)}[self.gives]


def of_probabilities(head, labels):
    return F.binary_cross_entropy(head[:, 0], labels.float())


@pytest.mark.parametrize(("gives", "loss"), [("logits", DiceBCE()), ("probabilities", of_probabilities)])
def test_one_channel_gives_the_masks_and_scores_of_two_classes(tmp_path, gives, loss):
    mask = (classes(0) > 0).astype(np.uint8)
    source = save(tmp_path / "images/a.png", mask * 255)
    save(tmp_path / "labels/a.png", mask * 255)
    module = SegmentationModule(DeepSupervisionLoss(loss), Threshold(gives))
    (found,) = trainer().validate(module, SegmentationData(val_root=tmp_path, patch_size=(8, 8)), verbose=False)
    assert (found["val/dice"], found["val/miou"]) == (1, 1)
    assert np.array_equal(load(module.predict_file(source, tmp_path / "out", probabilities=True)) > 0, mask)
    second = torch.sigmoid(20 * (torch.from_numpy(mask) - 0.5)).numpy()
    np.testing.assert_allclose(np.load(tmp_path / "out.probabilities.npy"), [1 - second, second], atol=1e-6)


def test_hd95_is_in_millimetres_and_a_missed_class_costs_the_diagonal(tmp_path):
    truth, predicted = np.zeros((2, 10, 12, 8), np.uint8)
    truth[2:7, 2:6, 1:4], predicted[3:7, 4:10, 2:7] = 1, 1
    save(tmp_path / "images/a.nii.gz", predicted.astype(np.float32))
    save(tmp_path / "labels/a.nii.gz", truth)

    def hd95():
        data = SegmentationData(val_root=tmp_path, patch_size=(8, 8, 8), intensity_window=(0, 1))
        module = SegmentationModule(DeepSupervisionLoss(DiceCE()), Threshold("two"), spatial_dims=3, hd95=True)
        return trainer().validate(module, data, verbose=False)[0]["val/hd95"]

    outlines = [(mask > 0) & ~ndimage.binary_erosion(mask) for mask in (truth, predicted)]
    distances = [ndimage.distance_transform_edt(~a, sampling=(1, 2, 3))[b] for a, b in (outlines, outlines[::-1])]
    assert hd95() == pytest.approx(max(np.percentile(each, 95) for each in distances))
    save(tmp_path / "images/a.nii.gz", np.zeros(truth.shape, np.float32))
    assert hd95() == pytest.approx(np.linalg.norm([10, 24, 24]))
