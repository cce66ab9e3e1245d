"""A MONAI pipeline whose transforms, data set, network, loss, sliding windows and metrics stay as they were."""

import tempfile
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pytorch_lightning as pl
import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, create_test_image_3d
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric, HausdorffDistanceMetric
from monai.networks.nets import DynUNet

from deepsup import DeepSupervisionLoss, DeepSupervisionModule

KEYS, PATCH = ["image", "label"], (16, 16, 16)


class Segmenter(DeepSupervisionModule):
    def infer(self, images):
        return sliding_window_inference(images, PATCH, 4, self)


def made_up_case(folder, index):
    case = {"name": f"case {index}"}
    volumes = create_test_image_3d(24, 24, 24, 3, 7, 4, 0.2, 1, random_state=np.random.RandomState(index))
    for key, voxels in zip(KEYS, volumes, strict=True):
        case[key] = str(Path(folder, f"{key}{index}.nii.gz"))
        nibabel.Nifti1Image(voxels.astype(np.float32), np.eye(4)).to_filename(case[key])
    return case


pl.seed_everything(0)
prepare = [T.LoadImaged(KEYS, ensure_channel_first=True), T.Orientationd(KEYS, "RAS"), T.ScaleIntensityd("image")]
augment = [T.RandCropByPosNegLabeld(KEYS, "label", PATCH, num_samples=2), T.RandFlipd(KEYS, 0.5, 0)]
with tempfile.TemporaryDirectory() as folder:
    cases = [made_up_case(folder, index) for index in range(10)]
    train = CacheDataset(cases[:8], T.Compose(prepare + augment).set_random_state(0), progress=False)
    val = CacheDataset(cases[8:], T.Compose(prepare), progress=False)

network = DynUNet(3, 1, 2, [3, 3, 3], [1, 2, 2], [2, 2], filters=[8, 16, 32], deep_supervision=True)
loss = DiceCELoss(to_onehot_y=True, softmax=True)
module = Segmenter(
    DeepSupervisionLoss(loss, weights="monai", stack_dim=1, main="0"),  # DynUNet stacks its heads in training
    network,
    optimizer=partial(torch.optim.AdamW, lr=0.01),
    metrics={"dice": DiceMetric(include_background=False), "hd95": HausdorffDistanceMetric(percentile=95)},
)
trainer = pl.Trainer(max_epochs=8, check_val_every_n_epoch=8, log_every_n_steps=4)
trainer.fit(module, DataLoader(train, batch_size=2, shuffle=True), DataLoader(val))
print(f"Dice {trainer.callback_metrics['val/dice']:.3f}, HD95 {trainer.callback_metrics['val/hd95']:.1f} voxels")
