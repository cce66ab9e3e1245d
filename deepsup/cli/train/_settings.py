"""A run's settings, in its folder, its checkpoints and its loggers."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from omegaconf import OmegaConf
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from ...training._packages import is_a
from .._config import as_plain
from .._data_identity import digests_of
from .._paths import leaves
from .._report import count_parameters
from .._stored_cases import held_out_digests, write_cases
from .._writing import write_whole
from ..compare._run_records import ABOUT, ERROR, changes_to_scoring, read_about
from ._start import Run

# The default callbacks change no result, and would be TensorBoard's first columns.
_NO_SETTINGS = ("run_dir", "ckpt_path", "logger.", "callbacks.checkpoint.", "callbacks.last.", "callbacks.images.")


def archive_scores(folder: Path) -> None:
    with suppress(FileNotFoundError):
        (folder / "scores.json").replace(folder / "earlier-scores.json")


def note_rescoring(run: Run) -> None:
    """A resume that trains no step has its checkpoint's settings, but is scored with those of now."""
    kept = ("seconds", "digests", "held_out", "overrides", "config")
    about: dict[str, Any] = {key: run.record[key] for key in kept if key in run.record}
    with suppress(ValueError, TypeError):
        about |= read_about(run.folder) if run.resumes_in_place else {}
    about["rescored_with"] = changes_to_scoring(about, as_plain(run.config), digests_of(run.config))
    write_whole(run.folder / ABOUT, json.dumps(about, indent=2) + "\n")


class RecordSettings(pl.Callback):
    """Writes the settings once the run is set up, so that a resume with a mistake in it leaves the folder as it was."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self._folder, self._record, self._config = folder, record, record["config"]

    def on_fit_start(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        self._record["digests"] = digests_of(OmegaConf.create(self._config))  # with what prepare_data has fetched
        self._record["held_out"] = held_out_digests(trainer.datamodule)
        write_cases(trainer.datamodule, self._folder)
        write_whole(self._folder / "config.yaml", OmegaConf.to_yaml(self._config))
        settings = self._as_columns()
        loggers: list[Any] = [] if trainer.fast_dev_run else trainer.loggers
        for logger in loggers:
            if is_a(logger, "TensorBoardLogger"):
                # Its log_hyperparams needs scores up front, and would hide the settings that only other runs have.
                logger.experiment.file_writer.add_summary(hparams_pb(settings, trial_id=str(self._folder)))
            elif is_a(logger, "CSVLogger", "WandbLogger"):
                logger.log_hyperparams(settings)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            archive_scores(self._folder)  # only a finished run has scores, and only a failed one an error
            for name in (ABOUT, ERROR):
                (self._folder / name).unlink(missing_ok=True)
        self._started = time.monotonic() - self._record["seconds"]

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._record["seconds"] = time.monotonic() - self._started

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            about: dict[str, Any] = {
                "seconds": round(self._record["seconds"], 1),
                "parameters": count_parameters(pl_module),
            }
            about["losses"] = sorted(tag for tag in trainer.callback_metrics if tag.startswith("head_loss/val/"))
            about |= {key: self._record[key] for key in ("digests", "held_out", "overrides", "config")}
            write_whole(self._folder / ABOUT, json.dumps(about, indent=2) + "\n")

    def _as_columns(self) -> dict[str, Any]:
        """The settings for a logger's table, without paths in the run's folder, in which all runs would differ."""
        values = dict(leaves(OmegaConf.to_container(OmegaConf.create(self._config), resolve=True)))
        return {
            key: value if isinstance(value, int | float | str) else "null" if value is None else str(value)
            for key, value in values.items()
            if not key.startswith(_NO_SETTINGS)
            and not key.endswith("_partial_")
            and str(self._folder) not in str(value)
        }
