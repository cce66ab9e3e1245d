"""``deepsup-train``."""

import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from pytorch_lightning.utilities import rank_zero_only

from ..supervision._errors import listing
from ..training._packages import is_a
from . import _checkpoints, _command
from ._build import build
from ._config import as_plain, key_of, typed_overrides
from ._report import RunReport, say, scores_in, show_scores
from ._runs import Run, is_sweep, open_run, write_config
from ._signals import StopOnSignal
from ._trainer import build_trainer, has_loader


def main() -> None:
    _command.run(train, "train")


def train(composed: DictConfig) -> None:
    leads = getattr(rank_zero_only, "rank", 0) == 0
    run = open_run(composed, leads=leads)
    config = run.config
    if isinstance(config.data.get("root"), str):  # so that the checkpoint finds its data from any folder
        config.data.root = str(Path(config.data.root).expanduser().absolute())
    data, module = build(config)
    run.load_into(module)
    report = RunReport()
    trainer = build_trainer(config, module, report, StopOnSignal(run.folder))
    if trainer.strategy.launcher is not None and not trainer.strategy.cluster_environment.creates_processes_externally:
        # The other ranks replay this command line. It must name this job alone, and this folder.
        sys.argv[1:] = _command_line(run)
        if is_sweep():  # and a process can launch ranks only once
            _run_apart()
            return
    stored = as_plain(config)
    module._run = {"config": stored, "overrides": run.overrides}
    if leads:
        write_config(run.folder, stored)
        _introduce(run, data, module)
    if config.get("compile"):
        (module if module.model is None else module.model).compile()
    trainer.fit(module, datamodule=data, ckpt_path=run.resumed, weights_only=True)
    _conclude(run, trainer, module, data, report)


def _command_line(run: Run) -> list[str]:
    arguments, flags = sys.argv[1:], []
    for flag, value in zip(arguments, [*arguments[1:], ""], strict=False):
        if flag.partition("=")[0] in ("--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn"):
            flags += [flag] if "=" in flag else [flag, value]
    overrides = [override for override in typed_overrides() if key_of(override) not in ("run_dir", "ckpt_path")]
    resumed = "null" if run.resumed is None else _command.quoted(run.resumed)
    return [*flags, *overrides, f"run_dir={_command.quoted(run.folder)}", f"ckpt_path={resumed}"]


def _run_apart() -> None:
    code = subprocess.run([sys.executable, "-m", "deepsup.cli._train", *sys.argv[1:]], check=False).returncode
    if code:
        sys.exit(code)


def _introduce(run: Run, data: Any, module: Any) -> None:
    network = type(module if module.model is None else module.model).__name__
    size = sum(p.numel() for p in module.parameters() if not torch.nn.parameter.is_lazy(p))
    source = "synthetic scenes" if getattr(data, "synthetic", False) else type(data).__name__
    say(f"Training {network} ({size:,} parameters) on {source}, in {run.folder}")
    if run.resumed is not None:
        say(f"Resuming {run.resumed}")
    if module._ignored_groups:
        say(f"{type(module).__name__} takes no {listing(module._ignored_groups)}, so those configs are not used.")


def _conclude(run: Run, trainer: Any, module: Any, data: Any, report: RunReport) -> None:
    """Score the best checkpoint, or the last where none was validated, and say where things are."""
    saved = [Path(c.best_model_path) for c in trainer.checkpoint_callbacks if getattr(c, "best_model_path", "")]
    best = trainer.strategy.broadcast(next((path for path in saved if path.exists()), None))
    step = trainer.global_step if best is None else _checkpoints.read(best)["global_step"]
    options = {"datamodule": data, "ckpt_path": best, "verbose": False, "weights_only": True}
    scores = report.scores.get(step)
    if scores is None and trainer.limit_val_batches and has_loader(data, "val"):
        trainer.validate(module, **options)
        scores = scores_in(trainer, "val")
    if run.config.test and trainer.limit_test_batches and has_loader(data, "test"):
        trainer.test(module, **options)
        scores = (scores or {}) | scores_in(trainer, "test")
    if not trainer.is_global_zero:
        return
    show_scores(scores or {})
    if getattr(data, "synthetic", False) and scores:
        say("These scores are on synthetic scenes.")
    if best is not None:
        say(f"{'Last' if best.name == 'last.ckpt' else 'Best'} checkpoint (step {step}): {best}")
    if any(is_a(logger, "TensorBoardLogger") for logger in trainer.loggers):
        say(f"Curves and pictures: tensorboard --logdir {shlex.quote(str(run.folder))}")


if __name__ == "__main__":
    main()
