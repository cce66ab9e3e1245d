"""``deepsup-train``."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from ..._lightning_private import set_average
from ...recipes._data._base import CaseData
from ...supervision._errors import listing
from ...training._command_options import CommandOptions
from ...training._module import set_command_options
from ...training._packages import is_a
from .. import _command, _data_identity
from .._arguments import CommandLine, quoted
from .._build import facts_of, unused_groups
from .._config import as_plain, is_sweep, key_of, sweep_folder, typed_in, typed_overrides
from .._report import RunReport, count_parameters, say
from .._same_split import SameSplit
from .._saving import SaveBeforeValidating, SaveFinalWeights
from .._stored_cases import shared_with_ranks
from .._trainer import build_trainer, launches_ranks, saves_checkpoints
from .._writing import write_whole
from ..compare._compare import compared_after_a_sweep
from ..compare._run_records import ERROR
from . import _cluster
from ._final_scores import score_run
from ._monitor import settle_mode
from ._resume import ResumeRun, keep_csv_rows
from ._runs import open_run
from ._seeds import SeedEachRank
from ._settings import RecordSettings
from ._signals import StopOnSignal, handled, passed_to_spawned_ranks, stop_signals
from ._start import Run, build_run

_SWEEP = "DEEPSUP_SWEEP"  # its folder, for a job that runs as a command of its own


def main() -> None:
    with compared_after_a_sweep() as for_sweeps:
        _command.run(train, "train", for_sweeps)


def train(composed: DictConfig, line: CommandLine) -> float | None:
    """The monitored score of the best checkpoint, for Hydra's sweepers."""
    leads = _cluster.leads()
    with open_run(composed, line, leads=leads) as run, _failure_noted(run) if leads else nullcontext():
        data, module = build_run(run)
        settle_mode(run, module)
        last = run.last if saves_checkpoints(run.config) else None
        record, report = _record_of(run, data), RunReport()
        own = [report, ResumeRun(run), RecordSettings(run.folder, record), SeedEachRank(run.config.seed)]
        trainer = build_trainer(
            run.config, module, [SaveBeforeValidating(last), SaveFinalWeights(last)] if last else [], own
        )
        numbers = stop_signals(trainer)
        trainer.callbacks.append(StopOnSignal(last, numbers, sweep_folder() or os.environ.get(_SWEEP)))
        if not (is_sweep() and launches_ranks(trainer)):
            _prepare(run, trainer, data, module, record, leads=leads)
            shared = shared_with_ranks(data, launches_ranks=launches_ranks(trainer))
            with shared, passed_to_spawned_ranks(trainer, numbers):
                trainer.fit(module, datamodule=data, ckpt_path=run.resumed, weights_only=True)
            # With training over, a warning of the job's end is no reason to stop scoring.
            with handled(set(numbers) - {signal.SIGINT, signal.SIGTERM}, signal.SIG_IGN):
                return score_run(run, trainer, module, data, report)
    return _run_apart(run, line, numbers)


@contextmanager
def _failure_noted(run: Run) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(OSError):  # the disk may be full
            write_whole(run.folder / ERROR, _command.explain(error) + "\n")
        raise


def _record_of(run: Run, data: Any) -> dict[str, Any]:
    """What checkpoints carry. ``SameSplit`` and ``RecordSettings`` add to it once the data is set up."""
    return {
        "config": as_plain(run.config),
        "overrides": run.overrides,
        "from_data": run.record.get("from_data", {}) | facts_of(data, run.config),
        "seconds": run.record.get("seconds", 0.0),
        "data_random": run.record.get("data_random"),
    }


def _prepare(run: Run, trainer: Any, data: Any, module: Any, record: dict[str, Any], *, leads: bool) -> None:
    data.setup = SameSplit(data, record)
    set_command_options(module, CommandOptions(record))
    if leads:
        _introduce(run, data, module)
        keep_csv_rows(trainer, run.resumed_step)
    if decay := OmegaConf.select(run.config, "callbacks.ema.decay"):
        for averaging in (each for each in trainer.callbacks if is_a(each, "EMAWeightAveraging")):
            set_average(averaging, partial(_warmed_up_average, decay))
    if run.config.get("compile"):
        (module if module.model is None else module.model).compile()


def _warmed_up_average(decay: float, average: Tensor, weights: Tensor, count: Tensor) -> Tensor:
    """One EMA update. As timm's, the decay rises as 1 − (1 + n)^(−2/3), so a short run forgets its first weights."""
    now = (1 - (1 + count) ** (-2 / 3)).clamp_max(decay)
    return now * average + (1 - now) * weights


def _run_apart(run: Run, line: CommandLine, numbers: list[int]) -> float | None:
    """One job of a sweep as a command of its own: ranks replay the command line, and a process launches them once."""
    replaced = ("run_dir", "ckpt_path", "init_from" if run.resumed else "")
    overrides = [override for override in typed_overrides() if key_of(override) not in replaced]
    overrides += [f"run_dir={quoted(run.folder)}", f"ckpt_path={quoted(run.resumed) if run.resumed else 'null'}"]
    command = [sys.executable, "-m", "deepsup.cli.train._train", *line.config_flags, *overrides]
    job = subprocess.Popen(command, cwd=typed_in(), env=os.environ | {_SWEEP: str(sweep_folder())})
    received: list[int] = []

    def pass_on(number: int, frame: Any) -> None:
        received.append(number)
        job.send_signal(number)

    with handled(numbers, pass_on):
        code = job.wait()
    if received or code - 128 in numbers:
        sys.exit(128 + received[0] if received else code)
    if code:
        raise RuntimeError(f"The run in {run.folder} ended with exit code {code}.")
    scores: dict[str, float] = json.loads((run.folder / "scores.json").read_text(encoding="utf-8"))
    return scores.get(run.config.monitor)


def _introduce(run: Run, data: Any, module: Any) -> None:
    network = type(module if module.model is None else module.model).__name__
    size = count_parameters(module)
    say(f"Training {network} ({size:,} parameters) on {_data_identity.describe(data, run.config)}, in {run.folder}")
    if run.resumed is not None:
        say(f"Resuming {run.resumed}")
    if not isinstance(data, CaseData) and (
        changed := _data_identity.changed_since(run.record.get("digests", {}), run.config)
    ):
        say(
            f"Files under {listing(changed)} have changed since the checkpoint. If validation data is among them, "
            "the best score so far no longer compares: choose another run_dir, and name the checkpoint."
        )
    if run.new_optimizer:
        say("The optimizer's or the scheduler's config has changed, so their state starts afresh.")
    if unused := unused_groups(run.config):
        say(f"{type(module).__name__} takes no {listing(unused)}, so those configs are not used.")
    for remark in run.remarks:
        say(remark)


if __name__ == "__main__":
    main()
