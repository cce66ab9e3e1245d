"""The end of a run: the scores of one checkpoint, on screen, in ``scores.json``, and for a sweeper."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...training._packages import is_a
from .. import _checkpoints
from .._report import RunReport, as_json, say, say_what_was_scored, scores_in, show_scores
from .._trainer import has_loader
from .._writing import write_whole
from ._settings import archive_scores, note_rescoring
from ._start import Run


def score_run(run: Run, trainer: Any, module: Any, data: Any, report: RunReport) -> float | None:
    """Score the best checkpoint, or the last where none was validated, and give the monitored value."""
    if (had_ended := trainer.global_step == run.resumed_step > 0) and trainer.is_global_zero:
        say("The run had ended already. To train on, raise its max_epochs, max_steps or early stopping's patience.")
    savers = [c for c in trainer.checkpoint_callbacks if getattr(c, "monitor", None) and c.best_model_path]
    savers.sort(key=lambda saver: saver.monitor != run.config.monitor)
    found = [("Best", Path(saver.best_model_path)) for saver in savers]
    if trainer.checkpoint_callbacks or run.last.exists():
        found += [("Last", path) for path in (run.last, run.resumed) if path is not None]
    kind, path = trainer.strategy.broadcast(next((each for each in found if each[1].exists()), (None, None)))
    step = trainer.global_step if path is None else _checkpoints.read(path)["global_step"]

    options = {"datamodule": data, "ckpt_path": path, "verbose": False, "weights_only": True}
    logged = report.logged.get(step)
    if logged is None and trainer.limit_val_batches and has_loader(data, "val"):
        trainer.validate(module, **options)
        logged = scores_in(trainer)
    scores = _of_split(logged or {}, "val")
    if run.config.test and trainer.limit_test_batches and has_loader(data, "test"):
        trainer.test(module, **options)
        scores |= _of_split(scores_in(trainer), "test")
    if not trainer.is_global_zero:
        return None

    monitored = (scores | (logged or {})).get(run.config.monitor)
    if monitored is None and kind == "Best" and savers[0].monitor == run.config.monitor:
        monitored = float(savers[0].best_model_score)
    if had_ended:
        note_rescoring(run)
    if (file := run.folder / "scores.json").exists() and file.read_bytes() != as_json(scores).encode():
        archive_scores(run.folder)
    write_whole(file, as_json(scores))
    if savers and kind != "Best":
        say(f"{savers[0].best_model_path} is gone, so these are not the best scores.")
    show_scores(scores)
    if scores:
        say_what_was_scored(trainer, data, run.config, sorted({tag.partition("/")[0] for tag in scores}, reverse=True))
    if kind == "Best" and savers[0].monitor != run.config.monitor:
        say(f"Your checkpoint callback has chosen by {savers[0].monitor}, and not by monitor={run.config.monitor}.")
    if path is not None:
        say(f"{kind} checkpoint (step {step}): {path}")
    ranks = any(is_a(each, "SampleRankingMixin") for each in trainer.callbacks)
    if ranks and (ranking := run.folder / "samples.csv").exists():
        say(f"The training samples, worst first: {ranking}")
    if any(is_a(logger, "TensorBoardLogger") for logger in trainer.loggers):
        say("All heads on one chart, once TensorBoard runs: http://localhost:6006/#custom_scalars")
        say(f"Curves and images: tensorboard --logdir {shlex.quote(str(run.folder))}")
    return monitored


def _of_split(logged: Mapping[str, float], split: str) -> dict[str, float]:
    return {tag: value for tag, value in logged.items() if tag.startswith(f"{split}/")}
