"""Training steps through a real Trainer."""

import tempfile
import warnings
from collections.abc import Iterable
from functools import partial
from itertools import repeat
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.warnings import PossibleUserWarning
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor

from .measure import Bench

# A rate of 0 costs as much as any other, and keeps the weights of all contestants equal.
SGD = partial(torch.optim.SGD, lr=0.0)


class Stopwatch(pl.Callback):
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.stamps: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.stamps.append(self.bench.now())


def fit(
    bench: Bench,
    module: pl.LightningModule,
    batch: tuple[Tensor, Tensor],
    callbacks: Iterable[pl.Callback] = (),
    steps: int = 2,
) -> float:
    """The mean seconds of a step on one batch."""
    return fit_on(bench, module, repeat(batch, steps + 1), callbacks)


def fit_on(
    bench: Bench, module: pl.LightningModule, batches: Iterable[Any], callbacks: Iterable[pl.Callback] = ()
) -> float:
    """The mean seconds of a step, logging to TensorBoard, after one that warms up."""
    watch = Stopwatch(bench)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.simplefilter("ignore", FutureWarning)
        trainer = pl.Trainer(
            accelerator=bench.device.type,
            devices=1,
            max_epochs=1,
            limit_val_batches=0,
            logger=TensorBoardLogger(folder),
            callbacks=[*callbacks, watch],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, batches)
    return (watch.stamps[-1] - watch.stamps[0]) / (len(watch.stamps) - 1)


def gradient(module: torch.nn.Module) -> Tensor:
    """The last step's gradient as one vector on the CPU, where a Trainer leaves its module."""
    return torch.cat([p.grad.flatten().cpu() for p in module.parameters() if p.grad is not None])
