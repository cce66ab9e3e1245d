"""Predicted keypoints in TensorBoard."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor
from torchvision.utils import draw_keypoints, make_grid

from deepsup.recipes.keypoints._heatmaps import find_peaks


class KeypointImages(Callback):
    """Draws the first validation batch, up to ``samples`` images, under the tag ``keypoints``.

    A green dot is a label, and a line leads from it to the main head's prediction, a red dot.
    """

    def __init__(self, samples: int = 4) -> None:
        self.samples = samples

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        if batch_idx or dataloader_idx or trainer.sanity_checking or not boards:
            return
        images = batch["image"][: self.samples]
        predicted = find_peaks(pl_module.predict_step({"image": images}))[0]
        panels = list(map(_panel, images.float().cpu(), batch["keypoints"].cpu(), predicted.cpu()))
        for board in boards:
            board.experiment.add_image("keypoints", make_grid(panels, nrow=4), trainer.global_step)


def _panel(image: Tensor, labelled: Tensor, predicted: Tensor) -> Tensor:
    pairs = torch.stack([labelled, predicted], 1)[labelled.isfinite().all(-1)] * image.shape[-1]
    image = draw_keypoints(image, pairs, [(0, 1)], colors="red", radius=1, width=1)
    panel: Tensor = draw_keypoints(image, pairs[:, :1], colors="lime", radius=1)
    return panel
