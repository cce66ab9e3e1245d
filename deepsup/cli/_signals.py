"""Ctrl-C and SIGTERM end a run at the next optimizer step, with a checkpoint."""

import signal
import sys
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from .._lightning_private import last_saved_step
from ..supervision._ranks import sum_over_ranks

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopOnSignal(pl.Callback):
    """Lightning's ``save_on_exception`` would save in the middle of a step, and on one rank alone."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "checkpoints" / "last.ckpt"
        self._received = 0
        self._step = 0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._listen()  # again: Lightning has put its own handler in meanwhile
        self._step = trainer.global_step

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._listen()  # before the loaders' workers fork, so that Ctrl-C spares them too

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        stepped, self._step = trainer.global_step > self._step, trainer.global_step
        # After an epoch's last batch come validation and the epoch's checkpoint, from which a resume is exact.
        if stepped and not trainer.is_last_batch:
            self._stop_if_asked(trainer, save=True)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.global_step in map(last_saved_step, trainer.checkpoint_callbacks):
            self._stop_if_asked(trainer, save=False)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stop_if_asked(trainer, save=False)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _listen(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: Any) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._received = number

    def _stop_if_asked(self, trainer: pl.Trainer, *, save: bool) -> None:
        asked = sum_over_ranks(torch.tensor([int(self._received == number) for number in _SIGNALS], device="cpu"))
        if not asked.any():
            return
        if save and trainer.checkpoint_callbacks:
            trainer.save_checkpoint(self._path, weights_only=False)
        if trainer.is_global_zero:
            resume = f" Resume with ckpt_path={self._path}" if self._path.exists() else ""
            print(f"\nStopped at step {trainer.global_step}.{resume}", file=sys.stderr, flush=True)
        trainer.strategy.barrier()
        raise SystemExit(128 + _SIGNALS[int(asked.argmax())])
