"""Checkpoints are written whole or not at all, and the final weights always."""

import math
import os
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from .._lightning_private import last_saved_step
from ._writing import replacing

_LONG_VALIDATION = 5  # seconds; torchrun kills a rank 30 after its SIGTERM


class WholeCheckpoints(TorchCheckpointIO):
    """Writes beside the target, then renames.

    Lightning writes in the system's temporary folder and moves the file, which across file systems is a copy
    that a kill or a full disk cuts short.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        try:
            with replacing(Path(path)) as partial, partial.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:  # torch's writer reports a failed write as a RuntimeError
            raise OSError(
                f"Could not write {path}: {error.__context__ or error}. Earlier checkpoints are whole. "
                "Free some space, and go on with ckpt_path=last."
            ) from error


class SaveFinalWeights(pl.Callback):
    """Writes ``last.ckpt`` when training ends, unless the last epoch has.

    It must come before ``WeightAveraging``, which at the end overwrites the weights that a resume needs.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not has_saved_epoch(trainer, self._path):
            trainer.save_checkpoint(self._path, weights_only=False)


class SaveBeforeValidating(pl.Callback):
    """Saves before the first validation, which may refuse the outputs, and before long ones, which no signal stops."""

    def __init__(self, path: Path) -> None:
        self._path, self._seconds = path, math.inf

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        is_fits = trainer.state.fn == "fit" and not trainer.sanity_checking
        if is_fits and trainer.strategy.broadcast(self._seconds > _LONG_VALIDATION):
            trainer.save_checkpoint(self._path, weights_only=False)
        self._started = time.monotonic()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self._seconds = time.monotonic() - self._started


def has_saved_epoch(trainer: pl.Trainer, path: Path) -> bool:
    """Whether a ModelCheckpoint wrote this file at the end of the epoch that has just ended. Every rank must ask."""
    savers: list[Any] = [c for c in trainer.checkpoint_callbacks if last_saved_step(c) == trainer.global_step]
    savers = [saver for saver in savers if saver.every_n_epochs and not saver.save_weights_only]
    has_saved = any(str(path) in (c.best_model_path, c.last_model_path) for c in savers)
    return trainer.strategy.broadcast(has_saved)
