import nibabel
import numpy as np
import pytest
import torch
from monai import transforms as T
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.transforms import v2

from deepsup import DeepSupervisionLoss
from deepsup.losses import DiceCE
from deepsup.recipes.segmentation import SegmentationData, SegmentationModule
from tests.cli.commands import succeed
from tests.recipes.segmentation.layouts import classes, load, save
from tests.toys import trainer

KEYS = ["image", "label"]


def module_of(network, **options):
    return SegmentationModule(DeepSupervisionLoss(DiceCE()), network, **options)


def inputs_of(network):
    seen = []
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
    return seen


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mean": [0.1, 0.2, 0.3], "std": 0.5}, v2.Normalize([0.1, 0.2, 0.3], [0.5] * 3)),
        ({"intensity_window": (50, 150)}, lambda image: ((image * 255 - 50) / 100).clamp(0, 1)),
        ({"transform": v2.Resize((8, 8))}, v2.Resize((8, 8))),
        ({"transform": [v2.Grayscale(3), T.NormalizeIntensityd("image", 0.5, 2)]}, lambda image: (image - 0.5) / 2),
    ],
)
def test_prediction_from_a_checkpoint_prepares_as_validation_did(pictures, tmp_path, settings, expected):
    seen, fitter = inputs_of(network := nn.Conv2d(3, 3, 1)), trainer(num_sanity_val_steps=0)
    fitter.fit(module_of(network), SegmentationData(pictures, patch_size=(8, 8), **settings))
    fitter.save_checkpoint(tmp_path / "a.ckpt")
    image = torch.from_numpy(load(pictures / "images/4.png") / 255).float().expand(3, -1, -1)
    assert_close(seen[-1][0], expected(image), atol=1e-3, rtol=0)

    def restored(**options):
        criterion = DeepSupervisionLoss(DiceCE())
        return SegmentationModule.load_from_checkpoint(
            tmp_path / "a.ckpt", criterion=criterion, model=network, **options
        )

    result = restored(transform=settings.get("transform")).predict_file(pictures / "images/4.png", tmp_path / "out")
    assert_close(seen[-1], seen[-2])
    assert load(result).shape == (14, 15)
    if "transform" in settings:
        with pytest.raises(ValueError, match=r"trained with a data\.transform"):
            restored().predict_file(pictures / "images/4.png", tmp_path / "out")


def test_transforms_come_from_the_config_and_reach_prediction(volumes):
    transform = (
        "data.transform={_target_:monai.transforms.Resized,keys:[image,label],spatial_size:[8,8,8],mode:nearest}"
    )
    augment = "data.augment=[{_target_:monai.transforms.RandGaussianNoised,keys:image}]"
    small = ["data.patch_size=[8,8,8]", "model.widths=[4,8,8]", "model.depths=null", "data.intensity_window=[0,100]"]
    settings = ["experiment=unet3d", "debug=quick", "run_dir=run", "data.root=task", "module.hd95=true"]
    assert "hd95" in succeed(volumes.parent, "train", *settings, *small, transform, augment)
    where = ["ckpt_path=run/checkpoints/last.ckpt", "input=task/imagesTr/00.nii.gz", "output=out"]
    succeed(volumes.parent, "predict", *where, "probabilities=true")
    labels, probabilities = (nibabel.load(volumes.parent / f"out/00{kind}.nii.gz") for kind in ("", ".probabilities"))
    assert (labels.shape, probabilities.shape) == ((7, 12, 9), (7, 12, 9, 3))
    np.testing.assert_allclose(probabilities.get_fdata().sum(-1), 1, atol=1e-5)
    assert np.array_equal(probabilities.get_fdata().argmax(-1), labels.get_fdata())
    assert np.array_equal(probabilities.affine, np.diag([1, 2, 3, 1]))


@pytest.mark.parametrize("step", [v2.RandomVerticalFlip(), T.RandFlipd(KEYS, 0.5, 0), T.RandRotate90d(KEYS, 0.7)])
def test_augmentation_moves_both_follows_the_seed_and_leaves_validation_alone(pictures, step):
    def batches(seed, **options):
        data = SegmentationData(pictures, patch_size=(8, 8), cache=True, **options)
        torch.manual_seed(seed)
        return [*data.train_dataloader(), *data.val_dataloader()]

    augmented, plain = batches(0, augment=step), batches(0)
    for images, labels in augmented:
        assert_close(images[:, 0], labels * 100 / 255)
    assert_close(batches(0, augment=step), augmented)
    assert_close(augmented[-1], plain[-1])
    with pytest.raises(AssertionError):
        assert_close(augmented, plain)


@pytest.mark.parametrize(
    ("key", "step", "message"),
    [
        ("transform", v2.CenterCrop(8), "Put other steps into data.augment"),
        ("transform", T.Flipd(KEYS, 1), "Put other steps into data.augment"),
        ("augment", T.Resized("image", (8, 8)), "must move both"),
        ("augment", T.Zoomd(KEYS, 1.3, mode="bilinear"), "blends the labels"),
        ("augment", T.RandSpatialCropSamplesd(KEYS, 8, num_samples=2), "num_samples=1"),
        ("augment", T.Flip(0), "Flip failed"),
    ],
)
def test_a_transform_that_would_part_labels_from_pixels_is_refused(pictures, key, step, message):
    data = SegmentationData(pictures, patch_size=(8, 8), **{key: step})
    with pytest.raises(ValueError, match=message):
        [*data.train_dataloader(), *data.val_dataloader()]


class Strict(nn.Conv2d):
    """Takes only multiples of 16, as a U-Net without padding of its own."""

    def forward(self, images):
        logits = super().forward(images)
        return [logits + 0 * F.interpolate(F.avg_pool2d(logits, 16), scale_factor=16), F.avg_pool2d(logits, 2)]


@pytest.mark.parametrize("options", [{}, {"size_divisor": 16}, {"window": (16, 16)}])
def test_a_size_that_the_network_cannot_take_is_padded_and_cropped_back(tmp_path, options):
    network, image = Strict(3, 3, 1), classes(0, (22, 10)) * 100
    module = SegmentationModule(DeepSupervisionLoss(DiceCE(), weights="halving"), network, **options).eval()
    images = torch.from_numpy(image / 255).float().expand(1, 3, -1, -1)
    expected = F.conv2d(images, network.weight, network.bias)
    with torch.no_grad():
        assert_close(module.infer(images), [expected, F.avg_pool2d(expected, 2)])
    result = module.predict_file(save(tmp_path / "a.png", image), tmp_path / "out")
    assert np.array_equal(load(result), expected[0].argmax(0))


def test_padding_hides_no_other_fault():
    with pytest.raises(RuntimeError, match=r"input\[1, 5, 22, 10\] to have 3 channels"):
        module_of(Strict(3, 3, 1)).infer(torch.zeros(1, 5, 22, 10))
