"""What the commands' tests name in ``_target_``."""

import multiprocessing
import os
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

from deepsup import DeepSupervisionModule


class Slow(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(0.005)
        image = torch.rand(1, 8, 8)
        return image, (image[0] > 0.5).long()


class Workers(pl.LightningDataModule):
    def __init__(self, batch_size, count, start="fork", persistent=False):
        super().__init__()
        self.count = count
        self.options = {"batch_size": batch_size, "multiprocessing_context": start, "persistent_workers": persistent}

    def train_dataloader(self):
        return DataLoader(Slow(self.count), num_workers=2, shuffle=True, **self.options)

    def val_dataloader(self):
        return DataLoader(Slow(self.count // 2), num_workers=1, **self.options)


class Witness(pl.Callback):
    """Writes down in which process a fit has begun, and each step that it finishes."""

    def on_fit_start(self, trainer, pl_module):
        Path(f"began{trainer.global_rank}").write_text(str(os.getpid()))

    def on_train_batch_end(self, trainer, *_):
        Path(f"step{trainer.global_rank}").write_text(str(trainer.global_step))


class Pooling(pl.Callback):
    """Leaving a Pool terminates its processes, and waits for them."""

    def on_train_epoch_end(self, trainer, pl_module):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(time.sleep, (1000,))
            time.sleep(0.2)


class Files(pl.LightningDataModule):
    """Samples from ``samples.pt`` in a folder."""

    def __init__(self, batch_size, count, root, val_root=None, scratch=None):
        super().__init__()
        self.batch_size, self.root, self.val_root = batch_size, root, val_root

    def train_dataloader(self):
        return DataLoader(torch.load(Path(self.root, "samples.pt")), self.batch_size)

    def val_dataloader(self):
        return DataLoader(torch.load(Path(self.val_root or self.root, "samples.pt")), self.batch_size)


class Splitting(pl.LightningDataModule):
    """Splits anew in each ``setup``, and writes down its test samples."""

    def __init__(self, batch_size, count):
        super().__init__()
        self.samples = [Slow(1)[0] for _ in range(16)]

    def setup(self, stage):
        self.train, self.test = random_split(self.samples, [12, 4])
        with Path("splits").open("a") as file:
            print(self.test.indices, self.samples[0][0].sum().item(), file=file)

    def train_dataloader(self):
        return DataLoader(self.train, 4, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.test, 4)


def write_samples(folder, noise=0.0):
    folder.mkdir(parents=True)
    images = torch.rand(16, 1, 8, 8)
    torch.save(
        [(image, (image[0] + noise * torch.randn(8, 8) > 0.5).long()) for image in images], folder / "samples.pt"
    )


def one_layer(in_channels, classes, **options):
    return nn.Conv2d(in_channels, classes, 1, **options)


class FixedArguments(DeepSupervisionModule):
    """Takes what the configs of version 0.1 gave."""

    def __init__(self, criterion, model, optimizer, scheduler, metrics, metric_heads):
        super().__init__(criterion, model, optimizer=optimizer, scheduler=scheduler, metrics=metrics)
