"""A user's LightningModule, to which the stored pickles refer by this name, and how it is trained."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassJaccardIndex

from deepsup import DeepSupervisionModule
from tests.stored.folders import image_of, labels_of


class MultiTask(DeepSupervisionModule):
    def __init__(self, criterion, segmenter, classifier):
        super().__init__(criterion, metrics={"iou": MulticlassJaccardIndex(3, ignore_index=255)}, metrics_at="target")
        self.save_hyperparameters(logger=False)
        self.segmenter, self.classifier = segmenter, classifier
        self.foreground = nn.Conv2d(3, 1, 2, stride=2)

    def forward(self, image):
        return {"seg": self.segmenter(image), "kind": self.classifier(image), "foreground": self.foreground(image)}


def loader():
    """Two batches."""
    return DataLoader([_sample(case) for case in range(4)], batch_size=2)


def trainer(folder, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(accelerator="cpu", default_root_dir=folder, **quiet | options)


def validate(module, folder):
    (scores,) = trainer(folder).validate(module, loader(), verbose=False)
    return {tag: scores[tag] for tag in ("val/loss", "val/iou")}


def _sample(case):
    labels = torch.tensor(labels_of(case)).long()
    return {
        "image": torch.tensor(image_of(case)).movedim(-1, 0) / 255,
        "labels": labels.index_fill(0, torch.arange(2 + case), 255),
        "foreground": (labels > 0).float()[None],
        "areas": labels.flatten().bincount()[1:],
    }
