import nibabel
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from deepsup import DeepSupervisionLoss
from deepsup.losses import DiceCE
from deepsup.recipes.segmentation import SegmentationData, SegmentationModule, UNet
from tests.ranks import on_ranks

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class NearestLevel(nn.Module):
    """Reads the fixtures' labels off their brightness: exactly in one head, and blurred in a coarse one."""

    in_channels = 1

    def __init__(self, levels):
        super().__init__()
        self.levels = torch.tensor(levels)

    def forward(self, images):
        logits = -(images[:, :1] - self.levels.view(-1, *[1] * (images.ndim - 2))).abs()
        return [logits, F.interpolate(logits, [(n + 1) // 2 for n in images.shape[2:]], mode="area")]


def module_of(model, **options):
    return SegmentationModule(DeepSupervisionLoss(DiceCE(), weights="halving"), model, **options).eval()


def test_a_coarse_head_is_scored_on_the_whole_labels(pictures):
    model, data = NearestLevel([0, 0.4, 0.8]), SegmentationData(pictures, patch_size=(8, 8))
    [scores] = pl.Trainer(**QUIET).validate(module_of(model, metric_heads="*"), data, verbose=False)
    [(images, labels)] = data.val_dataloader()
    predicted = F.interpolate(model(images)[1], labels.shape[1:], mode="bilinear").argmax(1)
    pairs = [(predicted == label, labels == label) for label in (1, 2)]
    assert scores["val/dice"] == 1
    assert scores["val/dice/1"] == pytest.approx(np.mean([2 * (p & t).sum() / (p.sum() + t.sum()) for p, t in pairs]))


def test_a_picture_is_predicted_to_a_palette_png(pictures, tmp_path):
    model = NearestLevel([0, 0.4, 0.8])
    model.in_channels = 3
    path = module_of(model).predict_file(pictures / "images/1.png", tmp_path / "a.b")
    with Image.open(path) as picture:
        assert (path.name, picture.mode) == ("a.b.png", "P")
        np.testing.assert_array_equal(picture, Image.open(pictures / "labels/1.png"))


def test_a_volume_is_predicted_by_windows_onto_its_own_grid(volumes, tmp_path):
    module = module_of(NearestLevel([-1.2, 0, 1.2]), spatial_dims=3, window=(4, 8, 4))
    written = nibabel.load(module.predict_file(volumes / "imagesTr/00.nii.gz", tmp_path / "a"))
    labels = nibabel.load(volumes / "labelsTr/00.nii.gz")
    np.testing.assert_array_equal(written.get_fdata(), labels.get_fdata())
    np.testing.assert_array_equal(written.affine, labels.affine)


def test_a_volume_with_other_channels_is_named(volumes, tmp_path):
    with pytest.raises(ValueError, match=r"00\.nii\.gz has 1 channels, but the network takes 4"):
        module_of(UNet(3, 4, 2, (2, 2)), spatial_dims=3).predict_file(volumes / "imagesTr/00.nii.gz", tmp_path)


def test_a_window_must_fit_the_dimensions():
    with pytest.raises(ValueError, match="spatial_dims=2"):
        module_of(None, window=(8, 8, 8))


def test_training_learns_the_labels(volumes):
    module = module_of(
        UNet(3, 1, 3, (8, 4, 4), (1, 1, 1)), spatial_dims=3, optimizer=lambda p: torch.optim.Adam(p, 0.03)
    )
    trainer = pl.Trainer(max_epochs=10, check_val_every_n_epoch=10, **QUIET)
    trainer.fit(module.train(), SegmentationData(volumes, patch_size=(8, 8, 8), cache=True))
    assert trainer.callback_metrics["val/dice"] > 0.9


def scores_of(root, devices):
    module = module_of(NearestLevel([-0.5, 0.7, 1.6]), spatial_dims=3, metric_heads="*")
    module.unused = nn.Parameter(torch.zeros(()))
    trainer = pl.Trainer(devices=devices, strategy="ddp" if devices > 1 else "auto", **QUIET)
    return trainer.validate(module, SegmentationData(root, patch_size=(8, 8, 8)), verbose=False)[0]


def test_two_ranks_score_three_cases_as_one_process_does(volumes):
    alone = scores_of(volumes, 1)
    assert 0 < alone["val/dice/1"] < alone["val/dice"] < 1
    assert on_ranks(2, scores_of, volumes, 2) == [pytest.approx(alone, rel=1e-6)] * 2
