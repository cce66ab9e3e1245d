"""A run's folder, and the checkpoint and config that it starts from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ..training._record import read_record
from . import _checkpoints
from ._config import key_of, lay_over, typed_overrides, with_other_choices


@dataclass
class Run:
    config: DictConfig
    folder: Path
    overrides: list[str]
    resumed: Path | None = None
    checkpoint: dict[str, Any] | None = None
    new_optimizer: bool = False
    facts: dict[str, Any] = field(default_factory=dict)  # what the resumed run took from its data

    @property
    def is_at_home(self) -> bool:
        """Whether it goes on from a checkpoint in its own folder."""
        return self.resumed is not None and self.resumed.parent.parent == self.folder

    def load_into(self, module: Any) -> None:
        """Give the module the resumed weights, if any, and let go of them."""
        if self.checkpoint is not None and self.resumed is not None:
            _checkpoints.load_into(module, self.checkpoint, self.resumed)
            self.checkpoint = None


def is_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def open_run(composed: DictConfig, *, leads: bool) -> Run:
    """Decide where this run lives and what it resumes. Only the rank that ``leads`` makes and guards the folder."""
    overrides = typed_overrides()
    if composed.name == "default" and (experiment := HydraConfig.get().runtime.choices.get("experiment")):
        composed.name = experiment
    chosen = is_sweep() or any(key_of(override) == "run_dir" for override in overrides)
    folder = Path(HydraConfig.get().runtime.output_dir if is_sweep() else str(composed.run_dir)).expanduser().resolve()
    run = Run(composed, folder, overrides, _checkpoint_to_resume(composed.ckpt_path, folder, chosen))
    if run.resumed is not None:
        run.checkpoint = _checkpoints.read(run.resumed)
        _take_stored_config(run, read_record(run.checkpoint))
        home = run.resumed.parent.parent
        # Going on from an older checkpoint in the same folder would overwrite the newer ones.
        if not chosen and (home / "config.yaml").exists() and _checkpoints.newest_in(home) == run.resumed:
            run.folder, chosen = home, True
    if leads:
        if chosen and not run.is_at_home and _checkpoints.newest_in(run.folder) is not None:
            raise FileExistsError(
                f"{run.folder} holds a run already. Add ckpt_path=last to resume it, or choose another run_dir."
            )
        run.folder = run.folder if chosen else _unused(run.folder)
    run.config.run_dir = str(run.folder).replace("${", "\\${")
    run.config.ckpt_path = None
    return run


def write_config(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(OmegaConf.to_yaml(config), encoding="utf-8")


def _checkpoint_to_resume(asked: str | None, folder: Path, chosen: bool) -> Path | None:
    if asked != "last":
        return None if asked is None else Path(str(asked)).expanduser().resolve()
    if chosen:  # so one command both starts a job and continues it after a requeue
        return _checkpoints.newest_in(folder)
    newest = _checkpoints.newest_in(*(run for run in folder.parent.glob("*") if run.is_dir()))
    if newest is None:
        raise FileNotFoundError(
            f"ckpt_path=last found no checkpoint under {folder.parent}. Name the run with run_dir=."
        )
    return newest


def _take_stored_config(run: Run, record: dict[str, Any]) -> None:
    """A resumed run keeps its config, but for what the command line now sets."""
    if not (stored := record.get("config")):
        return
    run.facts = record["from_data"]
    earlier, groups = record["overrides"], HydraConfig.get().runtime.choices
    chosen = [override for override in run.overrides if key_of(override) in groups and override not in earlier]
    values = [override for override in run.overrides if key_of(override) not in groups]
    if not any(key_of(override) == "experiment" for override in chosen):
        replaced = {key_of(override) for override in run.overrides}
        # Another trainer takes the same arguments; another scheduler does not.
        outdated = tuple(f"{key_of(override)}." for override in chosen if key_of(override) != "trainer")
        kept = [each for each in earlier if key_of(each) not in replaced and not key_of(each).startswith(outdated)]
        run.overrides = kept + run.overrides
        base = with_other_choices(stored, earlier, run.overrides) if chosen else stored
        run.config = lay_over(base, run.config, values)
    before, now = OmegaConf.create(stored), run.config
    run.new_optimizer = any(_resolved(before, group) != _resolved(now, group) for group in ("optimizer", "scheduler"))


def _resolved(config: DictConfig, group: str) -> Any:
    return OmegaConf.to_container(config[group], resolve=True) if config.get(group) else None


def _unused(folder: Path) -> Path:
    """A new folder, also when several runs start in the same second."""
    candidate, number = folder, 1
    while True:
        try:
            candidate.mkdir(parents=True)
            return candidate
        except FileExistsError:
            number += 1
            candidate = folder.with_name(f"{folder.name}_{number}")
