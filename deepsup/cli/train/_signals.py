"""Ctrl-C, SIGTERM and SLURM's signal to requeue end a run at the next optimizer step, with a checkpoint."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch.multiprocessing.spawn import ProcessExitedException

from ..._lightning_private import after_each_batch, cluster_of
from ...supervision._ranks import sum_over_ranks
from ...training._packages import is_a
from .._saving import has_saved_epoch
from . import _cluster
from ._runs import is_launched_rank
from ._workers import sheltered_workers

_ECHO = 0.5  # seconds within which a second SIGINT is the first one again, passed on by a parent


def stop_signals(trainer: pl.Trainer) -> list[int]:
    """The signals that stop a run, by priority. A user signal that already has a handler is left to it."""
    if _is_submitits():
        extra: list[int] = [number for number in (signal.SIGUSR2, signal.SIGUSR1) if callable(signal.getsignal(number))]
    else:
        wanted = (_requeue_signal(trainer), getattr(signal, "SIGUSR1", None))
        extra = [number for number in wanted if number and not callable(signal.getsignal(number))]
    return list(dict.fromkeys([*extra, signal.SIGTERM, signal.SIGINT]))


@contextmanager
def handled(numbers: Iterable[int], handler: Callable[[int, Any], None] | signal.Handlers) -> Iterator[dict[int, Any]]:
    """Gives the handlers from before, and puts them back."""
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield before
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


@contextmanager
def passed_to_spawned_ranks(trainer: pl.Trainer, numbers: list[int]) -> Iterator[None]:
    """Pass signals on under ``ddp_spawn`` and its kin, where this process is no rank and has to outlive the ranks."""
    launcher: Any = trainer.strategy.launcher
    spawns = is_a(launcher, "_MultiProcessingLauncher")
    with handled(numbers if spawns else (), lambda number, _: launcher.kill(number)):
        try:
            yield
        except ProcessExitedException as error:
            if (number := max(error.exit_code - 128, -error.exit_code)) not in numbers:
                raise
            raise SystemExit(128 + number) from None


class StopOnSignal(pl.Callback):
    """Lightning's own handlers, and ``save_on_exception``, would save in the middle of a step.

    Args:
        path: Where to save, if anywhere.
        numbers: From ``stop_signals``.
    """

    def __init__(self, path: Path | None, numbers: list[int], sweep: Path | str | None) -> None:
        self._path, self._numbers = path, numbers
        self._to_resume = f"ckpt_path={path}" if sweep is None else f"run_dir={sweep} ckpt_path=last"
        self._received: dict[int, float] = {}
        self._listening = ExitStack()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._pid = os.getpid()
            self._before = self._listening.enter_context(handled(self._numbers, self._note))
            self._listening.enter_context(sheltered_workers(set(self._numbers)))
            self._listening.enter_context(after_each_batch(trainer, partial(self._after_batch, trainer)))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._step = trainer.global_step

    def _after_batch(self, trainer: pl.Trainer) -> None:
        stepped, self._step = trainer.global_step > self._step, trainer.global_step
        # At max_steps a resume would have nothing to enter, and so would miss the last validation.
        if stepped and trainer.global_step != trainer.max_steps and (number := self._asked()):
            if self._path is not None:
                trainer.save_checkpoint(self._path, weights_only=False)
            self._stop(trainer, number)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if (number := self._asked()) and (self._path is None or has_saved_epoch(trainer, self._path)):
            self._stop(trainer, number)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if number := self._asked():
            self._stop(trainer, number)
        self._listening.close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        if not isinstance(exception, SystemExit):  # else it is on its way out, and a further signal changes nothing
            self._listening.close()

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGTERM and os.getpid() != self._pid:  # a forked child, such as a Pool's, is being ended
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        waited = time.monotonic() - self._received.setdefault(number, time.monotonic())
        if number == signal.SIGINT and waited > _ECHO:
            raise SystemExit(128 + number)  # a second Ctrl-C does not wait

    def _asked(self) -> int | None:
        """The signal that any rank has got."""
        counts = sum_over_ranks(torch.tensor([int(number in self._received) for number in self._numbers], device="cpu"))
        return next((number for number, count in zip(self._numbers, counts.tolist(), strict=True) if count), None)

    def _stop(self, trainer: pl.Trainer, number: int) -> None:
        for logger in trainer.loggers:
            logger.save()
        if trainer.is_global_zero:
            resume = f" Resume with {self._to_resume}" if self._path and self._path.exists() else ""
            print(f"\nStopped at step {trainer.global_step}.{resume}", file=sys.stderr, flush=True)
        if number not in (signal.SIGINT, signal.SIGTERM):
            if _is_submitits() and callable(self._before[number]):
                self._before[number](number, None)
            elif trainer.is_global_zero and number == _requeue_signal(trainer):
                print(_cluster.requeue(), file=sys.stderr, flush=True)
        trainer.strategy.barrier()
        # Lightning kills the first rank as soon as one that it launched has failed.
        raise SystemExit(0 if is_launched_rank() else 128 + number)


def _requeue_signal(trainer: pl.Trainer) -> int | None:
    """The signal on which to requeue a SLURM job, as the Trainer's ``SLURMEnvironment`` has it."""
    cluster = cluster_of(trainer)
    if _cluster.job_id() is None or not getattr(cluster, "auto_requeue", True):
        return None
    return getattr(cluster, "requeue_signal", signal.SIGUSR1)


def _is_submitits() -> bool:
    """Whether submitit runs this job. Its handler requeues, and is called once the checkpoint is written."""
    return "SUBMITIT_EXECUTOR" in os.environ
