"""What a resume needs beyond Lightning's own."""

import csv
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from ...training._optimizers import fast_forward
from ...training._packages import is_a
from .._report import say
from ._start import Run


class ResumeRun(pl.Callback):
    """Adapts a checkpoint to the run that takes it up."""

    def __init__(self, run: Run) -> None:
        self._home = run.last.parent if run.resumes_in_place else None  # which may have been moved
        self._new_optimizer = run.new_optimizer
        self._outdated: list[Path] = []  # the best by a monitor that has changed

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        if self._new_optimizer:  # the stored state would undo the new config
            checkpoint.update(optimizer_states=[], lr_schedulers=[])
        if "current_model_state" in checkpoint and not any(is_a(c, "WeightAveraging") for c in trainer.callbacks):
            pl_module.load_state_dict(checkpoint["current_model_state"])  # the optimizer's weights, not their average
        self._adapt_savers(trainer, checkpoint.get("callbacks", {}))
        self._adapt_stoppers(trainer, checkpoint.get("callbacks", {}))

    def _adapt_savers(self, trainer: Any, states: dict[str, Any]) -> None:
        folders = [getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks]
        for key, state in [(key, state) for key, state in states.items() if "best_k_models" in state]:
            stays = state["dirpath"] in folders and any(Path(state["dirpath"]).glob("*.ckpt"))
            if not stays and self._home is not None and Path(state["dirpath"]).name == "checkpoints":
                # At another path, ModelCheckpoint would forget its best score, and put a worse one in best.ckpt.
                state["dirpath"] = str(self._home)
                state["best_k_models"] = {self._moved(path): score for path, score in state["best_k_models"].items()}
                state.update({key: self._moved(path) for key, path in state.items() if key.endswith("_model_path")})
            elif not stays:
                del states[key]  # its files are another run's
        if self._home is not None and any(getattr(saver, "monitor", None) for saver in trainer.checkpoint_callbacks):
            keys = {saver.state_key for saver in trainer.checkpoint_callbacks}
            self._outdated = [
                Path(file) for key in states.keys() - keys for file in states[key].get("best_k_models", ())
            ]

    def _adapt_stoppers(self, trainer: Any, states: dict[str, Any]) -> None:
        for stopper in [c for c in trainer.callbacks if is_a(c, "EarlyStopping") and c.state_key in states]:
            states[stopper.state_key]["patience"] = stopper.state_dict()["patience"]  # the config's, not the stored one
            if states[stopper.state_key]["wait_count"] >= max(stopper.patience, 1) and not self._new_optimizer:
                trainer.should_stop = True  # it had stopped the run

    def on_train_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        for path in filter(Path.exists, self._outdated if trainer.is_global_zero else ()):
            kept = path.rename(path.with_stem(f"{path.stem}-until-step-{trainer.global_step}"))
            say(f"The checkpoint callback's settings have changed. Its best so far is kept as {kept}")
        for config in trainer.lr_scheduler_configs:
            scheduler: Any = config.scheduler
            if self._new_optimizer and not config.reduce_on_plateau:
                fast_forward(scheduler, trainer.global_step if config.interval == "step" else trainer.current_epoch)

    def _moved(self, path: str) -> str:
        return str(self._home / Path(path).name) if path and self._home else path


def keep_csv_rows(trainer: Any, step: int) -> None:
    """Lightning's CSV logger deletes the file that it finds. The rows up to the checkpoint's step are written again."""
    for logger in (each for each in trainer.loggers if is_a(each, "CSVLogger")):
        if (path := Path(logger.log_dir, "metrics.csv")).is_file():
            with path.open(newline="") as file:
                rows = [row for row in csv.DictReader(file) if row["step"] and int(row["step"]) < step]
            logger.experiment.metrics.extend(rows)
            logger.experiment.save()
