"""What a resume needs beyond Lightning's own."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from ..training._optimizers import fast_forward


class ResumeRun(pl.Callback):
    """Adapts a checkpoint to the run that takes it up.

    Args:
        home: The folder of checkpoints, if the run goes on in its own, which may have been moved.
        new_optimizer: Whether the optimizer's or the scheduler's config has changed. The stored state would undo that.
    """

    def __init__(self, home: Path | None, *, new_optimizer: bool) -> None:
        self._home = home
        self._new_optimizer = new_optimizer

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._new_optimizer:
            checkpoint.update(optimizer_states=[], lr_schedulers=[])
        for state in checkpoint.get("callbacks", {}).values() if self._home else ():
            # At another path, ModelCheckpoint would forget its best score, and overwrite best.ckpt with a worse one.
            if "best_k_models" in state and Path(state["dirpath"]).name == "checkpoints":
                state["dirpath"] = str(self._home)
                state["best_k_models"] = {self._moved(path): score for path, score in state["best_k_models"].items()}
                state.update({key: self._moved(path) for key, path in state.items() if key.endswith("_model_path")})

    def on_train_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        for config in trainer.lr_scheduler_configs if self._new_optimizer else ():
            if not config.reduce_on_plateau:
                fast_forward(
                    config.scheduler, trainer.global_step if config.interval == "step" else trainer.current_epoch
                )

    def _moved(self, path: str) -> str:
        return str(self._home / Path(path).name) if path and self._home else path
