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
from ..training._module import carry_in_checkpoints
from ..training._packages import is_a
from . import _checkpoints, _command
from ._build import build, check_facts, facts_of, unused_groups
from ._config import as_plain, key_of, typed_overrides
from ._report import RunReport, qualify_scores, say, scores_in, show_scores
from ._resume import ResumeRun
from ._runs import Run, is_sweep, open_run, write_config
from ._signals import StopOnSignal
from ._trainer import build_trainer, has_loader


def main() -> None:
    _command.run(train, "train")


def train(composed: DictConfig) -> None:
    leads = getattr(rank_zero_only, "rank", 0) == 0
    run = open_run(composed, leads=leads)
    config = run.config
    _settle(config)
    data, module = build(config)
    check_facts(data, run.facts)
    run.load_into(module)
    report = RunReport()
    resume = ResumeRun(run.folder / "checkpoints" if run.is_at_home else None, new_optimizer=run.new_optimizer)
    trainer = build_trainer(config, module, report, resume, StopOnSignal(run.folder))
    if trainer.strategy.launcher is not None and not trainer.strategy.cluster_environment.creates_processes_externally:
        # The other ranks replay this command line. It must name this job alone, and this folder.
        sys.argv[1:] = _command_line(run)
        if is_sweep():  # and a process can launch ranks only once
            _run_apart()
            return
    stored = as_plain(config)
    carry_in_checkpoints(module, config=stored, overrides=run.overrides, from_data=run.facts | facts_of(data, config))
    if leads:
        write_config(run.folder, stored)
        _introduce(run, data, module)
    if config.get("compile"):
        (module if module.model is None else module.model).compile()
    trainer.fit(module, datamodule=data, ckpt_path=run.resumed, weights_only=True)
    _conclude(run, trainer, module, data, report)


def _settle(config: DictConfig) -> None:
    root = config.data.get("root")
    if isinstance(root, str) and Path(root).expanduser().exists():  # so that a checkpoint finds it from any folder
        config.data.root = str(Path(root).expanduser().absolute())
    if config.monitor_mode is None and config.monitor is not None and "loss" not in config.monitor:
        raise ValueError(f"Is a higher or a lower {config.monitor} better? Set monitor_mode=max or monitor_mode=min.")


def _command_line(run: Run) -> list[str]:
    spellings = (("--config-dir", "-cd"), ("--config-path", "-cp"), ("--config-name", "-cn"))
    flags = [f"{names[0]}={value}" for names in spellings for value in _command.flag_values(*names)]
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
    if run.new_optimizer:
        say("The optimizer's or the scheduler's config has changed, so their state starts afresh.")
    if unused := unused_groups(run.config):
        say(f"{type(module).__name__} takes no {listing(unused)}, so those configs are not used.")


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
    if scores:
        qualify_scores(data)
    if best is not None:
        say(f"{'Last' if best.name == 'last.ckpt' else 'Best'} checkpoint (step {step}): {best}")
    if any(is_a(logger, "TensorBoardLogger") for logger in trainer.loggers):
        say(f"Curves and pictures: tensorboard --logdir {shlex.quote(str(run.folder))}")


if __name__ == "__main__":
    main()
