"""Where a run lives, and which checkpoint it goes on from."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from . import _folders, _slurm
from ._checkpoints import newest_in
from ._config import as_text, follow_run_dir, is_sweep, key_of, typed_overrides
from ._paths import local, refuse_url
from ._start import Run, start_from

_FOR_RANKS = "DEEPSUP_RUN"  # the first rank's decision, for the ranks that it launches


def was_launched_by_rank_0() -> bool:
    return _FOR_RANKS in os.environ and os.environ.get("LOCAL_RANK", "0") != "0"


@contextmanager
def open_run(composed: DictConfig, unchecked: list[str], *, leads: bool) -> Iterator[Run]:
    """Only the rank that ``leads`` makes and holds the folder. Under torchrun or SLURM the others may name another."""
    hydra, start = HydraConfig.get(), partial(start_from, composed=composed, unchecked=unchecked)
    if composed.name == "default" and (experiment := hydra.runtime.choices.get("experiment")):
        composed.name = experiment
    asked, is_stated = _asked_folder(composed)
    owner = {"asked": str(asked) if is_stated else None, "job": _slurm.job_id(), "overrides": typed_overrides()}
    if was_launched_by_rank_0():
        folder, resumed, is_at_home = json.loads(os.environ[_FOR_RANKS])
        run = start(resumed and Path(resumed))
        run.folder, run.is_at_home = Path(folder), is_at_home
    else:
        run = _choose(composed, start, asked, owner)
        _place(run, asked, is_stated=is_stated, may_make=leads)
    if not is_sweep() and hydra.run.dir != "." and Path(hydra.runtime.output_dir).resolve() != asked:
        run.remarks.append("run_dir is the run's folder. hydra.run.dir gets Hydra's own files only.")
    run.config.run_dir, run.config.ckpt_path = as_text(run.folder), None
    follow_run_dir(run.config)
    if not leads:
        yield run
        return
    with _folders.locked(run.folder):
        if not run.is_at_home and newest_in(run.folder) is not None:
            raise FileExistsError(
                f"{run.folder} holds a run already. Add ckpt_path=last to resume it, or choose another run_dir."
            )
        _folders.note_owner(run.folder, owner)
        if hydra.job.chdir:
            os.chdir(run.folder)
        os.environ[_FOR_RANKS] = json.dumps([str(run.folder), run.resumed and str(run.resumed), run.is_at_home])
        try:
            yield run
        finally:
            del os.environ[_FOR_RANKS]


def _asked_folder(composed: DictConfig) -> tuple[Path, bool]:
    """And whether that very folder was named, rather than a new one for each start."""
    hydra, raw = HydraConfig.get(), OmegaConf.to_container(composed)
    if is_sweep():
        refuse_url("run_dir", hydra.sweep.dir)
        return Path(hydra.runtime.output_dir).resolve(), True
    if hydra.run.dir != "." and str(raw["run_dir"]).startswith("runs/${name}/${now:"):  # type: ignore[call-overload,index]
        refuse_url("hydra.run.dir", hydra.run.dir)
        typed = [each for each in hydra.overrides.hydra if key_of(each) == "hydra.run.dir"]
        is_stated = any("${now:" not in each and "${run_dir}" not in each for each in typed)
        return Path(hydra.runtime.output_dir).resolve(), is_stated
    return local("run_dir", composed.run_dir).resolve(), "run_dir" in map(key_of, typed_overrides())


def _choose(composed: DictConfig, start: Callable[[Path | None], Run], asked: Path, owner: dict[str, Any]) -> Run:
    if _slurm.was_requeued():  # the job goes on with its own run, however that began
        own = [folder for folder in _folders.neighbours(asked) if _folders.owner_of(folder) == owner]
        if newest := newest_in(*own):
            return start(newest)
    if composed.ckpt_path is None:
        return start(None)
    if composed.ckpt_path != "last":
        if composed.get("init_from") is not None and "init_from" in map(key_of, typed_overrides()):
            raise ValueError("ckpt_path resumes a run, and init_from starts a new one from weights. Give one of them.")
        return start(local("ckpt_path", composed.ckpt_path).resolve())
    if owner["asked"] is None:
        if (newest := newest_in(*_folders.neighbours(asked))) is None:
            raise FileNotFoundError(
                f"ckpt_path=last found no checkpoint under {asked.parent}. Name the run with run_dir=."
            )
        return start(newest)
    # One command both starts a job and continues it, also where it has had to branch off.
    run = start(newest_in(asked))
    branches = map(start, filter(None, map(newest_in, _folders.branches(asked) if run.new_data else ())))
    return next((branch for branch in branches if not branch.new_data), run)


def _place(run: Run, asked: Path, *, is_stated: bool, may_make: bool) -> None:
    home = None if run.resumed is None else run.resumed.parent.parent
    is_own = home is not None and (
        home in (asked, *_folders.branches(asked)) if is_stated else (home / "config.yaml").exists()
    )
    is_made_for_it = asked == Path(HydraConfig.get().runtime.output_dir).resolve() and not _folders.owner_of(asked)
    # From an older checkpoint, or on other data, it would overwrite what the run has reached.
    if home is not None and is_own and not run.new_data and newest_in(home) == run.resumed:
        run.folder, run.is_at_home = home, True
    elif not may_make or (not is_own if is_stated else is_made_for_it):
        run.folder = asked
    else:
        run.folder = _folders.unused(asked)
