"""Volumes reach the network at one spacing, and are scored and written on their own grids."""

import nibabel
import numpy as np
import pytest
import torch
from torch import nn

from deepsup import DeepSupervisionLoss
from deepsup.losses import DiceCE
from deepsup.recipes.segmentation import SegmentationData, SegmentationModule
from tests.toys import trainer


class Threshold(nn.Module):
    """Finds what is above a half, and keeps the size of each input."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, volumes):
        self.sizes.append(tuple(volumes.shape[2:]))
        return torch.cat([0.5 - volumes, volumes - 0.5], 1)


def write_scan(root, name, thickness, *, unit=("mm", 1), shift=0):
    """A slab from 8 to 16 mm, in a scan of 8 × 8 × 24 mm. ``shift`` moves its labels by whole slices."""
    depth = (np.arange(24 // thickness) + 0.5) * thickness
    slab = np.broadcast_to((depth > 8) & (depth < 16), (8, 8, len(depth)))
    noise = np.random.default_rng(list(name.encode())).uniform(0, 0.01, slab.shape)
    for folder, values in {"imagesTr": slab + noise, "labelsTr": np.roll(slab, shift, 2).astype(np.uint8)}.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        volume = nibabel.Nifti1Image(values, np.diag([*np.array([-1, 1, thickness]) * unit[1], 1]))
        volume.header.set_xyzt_units(unit[0] if folder == "imagesTr" else None)
        volume.to_filename(root / folder / f"{name}.nii.gz")
    return root / f"imagesTr/{name}.nii.gz"


def module_of(**options):
    return SegmentationModule(DeepSupervisionLoss(DiceCE()), Threshold(), spatial_dims=3, **options)


@pytest.mark.parametrize("window", [None, (8, 8, 8)])
def test_thick_slices_are_resampled_to_the_median_and_scored_on_their_own_grid(tmp_path, window):
    scans = [write_scan(tmp_path, str(i), thickness) for i, thickness in enumerate([1, 1, 4, 1, 4])]
    data = SegmentationData(tmp_path, patch_size=(8, 8, 24), standardize=False, batch_size=4)
    ((images, labels),) = data.train_dataloader()
    assert torch.equal(labels, labels[:1].expand(4, -1, -1, -1))
    assert torch.equal(images[:, 0] > 0.51, labels == 1)

    module = module_of(window=window, hd95=True)
    (scores,) = trainer().validate(module, data, verbose=False)
    assert (scores["val/dice"], scores["val/hd95"], module.model.sizes[-1]) == (1, 0, window or (8, 8, 24))
    predicted = nibabel.load(module.predict_file(scans[-1], tmp_path / "result"))
    truth = nibabel.load(tmp_path / "labelsTr/4.nii.gz")
    assert np.array_equal(predicted.dataobj, truth.dataobj)
    assert np.array_equal(predicted.affine, truth.affine)


@pytest.mark.parametrize(("spacing", "size"), [(None, (8, 8, 6)), (2, (4, 4, 12)), ([1, 2, 3], (8, 4, 8))])
def test_a_spacing_can_be_stated(tmp_path, spacing, size):
    write_scan(tmp_path, "a", 4)
    ((image, labels),) = SegmentationData(val_root=tmp_path, patch_size=(8, 8, 8), spacing=spacing).val_dataloader()
    assert (image.shape[2:], labels.shape[1:]) == (size, (8, 8, 6))


def test_a_header_in_micrometres_gives_millimetres(tmp_path):
    write_scan(tmp_path, "a", 1, unit=("micron", 100), shift=1)
    data = SegmentationData(val_root=tmp_path, patch_size=(8, 8, 8), standardize=False)
    assert trainer().validate(module_of(hd95=True), data, verbose=False)[0]["val/hd95"] == pytest.approx(0.1)


def test_an_rgb24_volume_has_three_channels(tmp_path):
    scan = nibabel.load(path := write_scan(tmp_path, "a", 4))
    colours = np.zeros(scan.shape, [("R", "u1"), ("G", "u1"), ("B", "u1")])
    colours["G"], colours["B"] = 20, 30
    nibabel.Nifti1Image(colours, scan.affine).to_filename(path)
    data = SegmentationData(val_root=tmp_path, patch_size=(8, 8, 8), standardize=False)
    assert (data.in_channels, data.val_dataloader().dataset[0][0][:, 0, 0, 0].tolist()) == (3, [0, 20, 30])


def test_beside_a_transform_standardising_must_be_stated(tmp_path):
    def mean_of(**options):
        data = SegmentationData(val_root=tmp_path, patch_size=(8, 8, 8), transform=lambda case: case, **options)
        return float(data.val_dataloader().dataset[0][0].mean())

    write_scan(tmp_path, "a", 1)
    with pytest.raises(ValueError, match=r"data\.standardize=true, or false"):
        mean_of()
    found = [mean_of(standardize=True), mean_of(standardize=False), mean_of(intensity_window=(0, 2))]
    assert found == pytest.approx([0, 1 / 3, 1 / 6], abs=0.01)


@pytest.mark.parametrize(("sides", "spacing"), [(3, "mean"), (3, [1, 1]), (3, 0), (2, 1.5)])
def test_an_impossible_spacing_is_named(tmp_path, sides, spacing):
    with pytest.raises(ValueError, match=r"data\.spacing"):
        SegmentationData(tmp_path, patch_size=[8] * sides, spacing=spacing)
