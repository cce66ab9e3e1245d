"""Where a run lives, and which checkpoint it goes on from."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from .._arguments import CommandLine
from .._checkpoints import newest_in
from .._config import as_text, follow_run_dir, is_sweep, key_of, typed_overrides
from .._paths import local, refuse_url
from . import _cluster, _folders
from ._start import Run, start_from

_FOR_RANKS = "DEEPSUP_RUN"  # a process's decision, for the ranks that it launches
_DEFAULT_RUN_DIR = "runs/${name}/${now:%Y-%m-%d_%H-%M-%S}"  # as in train.yaml

Start = Callable[[Path | None], Run]


class _Asked(NamedTuple):
    folder: Path
    is_stated: bool  # that very folder was named, rather than a new one for each start


def is_launched_rank() -> bool:
    """Whether Lightning started this process, from the one that the command began in."""
    return _FOR_RANKS in os.environ and os.environ.get("LOCAL_RANK", "0") != "0"


@contextmanager
def open_run(composed: DictConfig, line: CommandLine, *, leads: bool) -> Iterator[Run]:
    """Choose the run's folder and checkpoint, and hold the folder while inside.

    Only the rank that ``leads`` makes and holds the folder. Under torchrun or SLURM the others may name another.
    """
    hydra, start = HydraConfig.get(), partial(start_from, composed=composed, unchecked=line.unchecked)
    if composed.name == "default" and (experiment := hydra.runtime.choices.get("experiment")):
        composed.name = experiment
    asked = _asked_folder(composed)
    if is_launched_rank():
        folder, resumed, resumes_in_place = json.loads(os.environ[_FOR_RANKS])
        run = start(resumed and Path(resumed))
        run.folder, run.resumes_in_place = Path(folder), resumes_in_place
    else:
        own = _before_requeue(asked.folder)
        run = _choose(composed, start, asked) if own is None else start(own)
        if own is None and not asked.is_stated and run.config.name != composed.name:
            composed.name = as_text(run.config.name)  # a branch goes beside the runs of its name
            asked = _asked_folder(composed)
            run = start(own) if (own := _before_requeue(asked.folder)) else run
        if own is None:
            _place(run, asked, is_newest=composed.ckpt_path == "last", may_make=leads)
            _refuse_other_job(run, line)
        else:
            run.folder, run.resumes_in_place = own.parent.parent, True
    if not is_sweep() and hydra.run.dir != "." and _hydras_folder() != asked.folder:
        run.remarks.append("run_dir is the run's folder. hydra.run.dir gets Hydra's own files only.")
    run.config.run_dir, run.config.ckpt_path = as_text(run.folder), None
    follow_run_dir(run.config)
    decision = json.dumps([str(run.folder), run.resumed and str(run.resumed), run.resumes_in_place])
    with _held(run, asked) if leads else nullcontext():
        if hydra.job.chdir and run.folder.is_dir():
            os.chdir(run.folder)
        os.environ[_FOR_RANKS] = decision
        try:
            yield run
        finally:
            del os.environ[_FOR_RANKS]


@contextmanager
def _held(run: Run, asked: _Asked) -> Iterator[None]:
    with _folders.locked(run.folder):
        if not run.resumes_in_place and newest_in(run.folder) is not None:
            raise FileExistsError(
                f"{run.folder} holds a run already. Add ckpt_path=last to resume it, or choose another run_dir."
            )
        _folders.note_start(run.folder, {"asked": str(asked.folder) if asked.is_stated else None, "job": _this_job()})
        yield


def _hydras_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir).resolve()


def _asked_folder(composed: DictConfig) -> _Asked:
    hydra, raw = HydraConfig.get(), OmegaConf.to_container(composed)
    if is_sweep():
        refuse_url("run_dir", hydra.sweep.dir)
        return _Asked(_hydras_folder(), is_stated=True)
    if hydra.run.dir == "." or raw["run_dir"] != _DEFAULT_RUN_DIR:  # type: ignore[call-overload,index]
        return _Asked(local("run_dir", composed.run_dir).resolve(), "run_dir" in map(key_of, typed_overrides()))
    refuse_url("hydra.run.dir", hydra.run.dir)
    typed = [each for each in hydra.overrides.hydra if key_of(each) == "hydra.run.dir"]
    return _Asked(_hydras_folder(), any("${now:" not in each and "${run_dir}" not in each for each in typed))


def _this_job() -> Any:
    """One SLURM job may run several commands."""
    return _cluster.job_id() and [_cluster.job_id(), typed_overrides()]


def _before_requeue(folder: Path) -> Path | None:
    """The newest checkpoint of this job's earlier life, whose folder may have had another time in its name."""
    if not _cluster.was_requeued():
        return None
    sweeps = _folders.neighbours(folder.parent) if is_sweep() else []
    near = {*_folders.neighbours(folder), *(sweep / folder.name for sweep in sweeps)}
    return newest_in(*(each for each in near if any(s["job"] == _this_job() for s in _folders.starts_in(each))))


def _choose(composed: DictConfig, start: Start, asked: _Asked) -> Run:
    if composed.ckpt_path is None:
        return start(None)
    if composed.ckpt_path != "last":
        if composed.get("init_from") is not None and "init_from" in map(key_of, typed_overrides()):
            raise ValueError("ckpt_path resumes a run, and init_from starts a new one from weights. Give one of them.")
        return start(local("ckpt_path", composed.ckpt_path).resolve())
    if not asked.is_stated:
        if (newest := newest_in(*_folders.neighbours(asked.folder))) is None:
            raise FileNotFoundError(
                f"ckpt_path=last found no checkpoint under {asked.folder.parent}. Name the run with run_dir=."
            )
        return start(newest)
    return start(newest_in(asked.folder))  # one command both starts a job and continues it


def _place(run: Run, asked: _Asked, *, is_newest: bool, may_make: bool) -> None:
    home = None if run.resumed is None else run.resumed.parent.parent
    if asked.is_stated:
        is_own = home in (asked.folder, *_folders.branches(asked.folder))
        is_free = not is_own  # or it is another run's, which is refused
    else:
        is_own = home is not None and (home / "config.yaml").exists()
        is_free = asked.folder == _hydras_folder() and not _folders.starts_in(asked.folder)  # Hydra has just made it
    # From an older checkpoint, it would overwrite what the run has reached.
    if home is not None and is_own and (is_newest or newest_in(home) == run.resumed):
        run.folder, run.resumes_in_place = home, True
    else:
        run.folder = asked.folder if is_free or not may_make else _folders.unused(asked.folder)


def _refuse_other_job(run: Run, line: CommandLine) -> None:
    """A sweep's folders go by number, so a sweep over other values would take these weights for its own."""
    if not (is_sweep() and run.resumes_in_place):
        return
    swept = {*line.swept, *map(key_of, HydraConfig.get().sweeper.get("params") or ())}
    before, now = (
        {key_of(o): o.partition("=")[2] for o in each} for each in (run.record.get("overrides", ()), typed_overrides())
    )
    for key in swept & before.keys() & now.keys():
        if before[key] != now[key] and not key.startswith("trainer.max_"):
            raise FileExistsError(
                f"{run.folder} holds the job with {key}={before[key]}, not {now[key]}. Choose another run_dir."
            )
