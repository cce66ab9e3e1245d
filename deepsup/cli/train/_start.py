"""The config that a run starts with: as composed, or its checkpoint's with the command line laid over it."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ...supervision._errors import listing
from ...training._record import read_record
from .. import _checkpoints, _data_identity
from .._build import build, check_facts
from .._config import as_text, key_of, lay_over, resolved, typed_overrides
from .._paths import anchor_paths, leaves, local
from ._choices import composed_with, drop_unfit_keys, is_choice, refuse_idle_balance, with_other_choices
from ._pretrained import settle_pretraining
from ._weights import init_from

# The command fills these in.
_SETTLED = (
    *("run_dir.", "init_from.", "monitor_mode.", "criterion.combine.shape."),
    *("data.mean.", "data.std.", "data.ignore_index."),
)


@dataclass
class Run:
    config: DictConfig
    overrides: list[str]
    resumed: Path | None
    checkpoint: dict[str, Any] | None = None
    record: dict[str, Any] = field(default_factory=dict)  # of that checkpoint
    resumed_step: int = 0
    new_optimizer: bool = False
    folder: Path = Path()
    resumes_in_place: bool = False  # whether it goes on in its checkpoint's folder
    remarks: list[str] = field(default_factory=list)

    @property
    def last(self) -> Path:
        return self.folder / "checkpoints" / "last.ckpt"


def start_from(checkpoint: Path | None, composed: DictConfig, unchecked: list[str]) -> Run:
    refuse_idle_balance(composed)
    run = Run(composed.copy(), typed_overrides(), checkpoint)
    if checkpoint is not None:
        run.checkpoint = _checkpoints.read(checkpoint)
        run.record, run.resumed_step = read_record(run.checkpoint), run.checkpoint.get("global_step", 0)
    stored = run.record.get("config")
    if not (stored and _take_stored_config(run, stored, unchecked)):
        if unchecked:
            _refuse_unknown(unchecked, composed_with([each for each in run.overrides if key_of(each) not in unchecked]))
        if dropped := drop_unfit_keys(run.config, run.overrides):
            run.remarks.append(f"The experiment's {listing(dropped)} would not fit what you chose, so it goes without.")
        settle_pretraining(run.config)
    anchor_paths(run.config)
    if run.config.get("init_from") is not None:
        run.config.init_from = as_text(local("init_from", run.config.init_from))
    if stored:
        before = OmegaConf.create(stored)
        anchor_paths(before)
        run.new_optimizer = any(resolved(before, g) != resolved(run.config, g) for g in ("optimizer", "scheduler"))
        _refuse_another_run(run, _data_identity.differences(before, run.record.get("digests", {}), run.config))
    return run


def _refuse_another_run(run: Run, keys: list[str]) -> None:
    """Refuse a resume that changes the data, network or criterion: its best score would no longer compare."""
    if keys := [key for key in keys if f"{key}." not in _SETTLED or OmegaConf.select(run.config, key) is not None]:
        sources = HydraConfig.get().runtime.config_sources
        kept = list({f"--config-dir={each.path}": None for each in sources if each.provider == "command-line"})
        kept += [each for each in run.overrides if key_of(each) not in ("ckpt_path", "run_dir", "init_from")]
        raise ValueError(
            f"A resume goes on with the same data, network and criterion, but {listing(keys)} would change. To start "
            f"another run from these weights:\n  deepsup-train {shlex.join([*kept, f'init_from={run.resumed}'])}"
        )


def build_run(run: Run) -> tuple[Any, Any]:
    """The data module, and the LightningModule with the weights that the run starts from."""
    data, module = build(run.config, run.checkpoint)
    check_facts(data, run.record.get("from_data", {}))
    if run.checkpoint is not None and run.resumed is not None:
        _checkpoints.load_into(module, run.checkpoint, run.resumed)
        run.checkpoint = None  # it may be large
        if "init_from" in map(key_of, typed_overrides()):
            run.remarks.append("init_from is for a run's first start, and is not read now.")
    elif run.config.get("init_from") is not None:
        run.remarks += init_from(module, Path(run.config.init_from))
    return data, module


def _take_stored_config(run: Run, stored: dict[str, Any], unchecked: list[str]) -> bool:
    """A resumed run keeps its config, but for what the command line now sets. Another experiment composes it anew."""
    earlier = run.record["overrides"]
    chosen = [override for override in run.overrides if is_choice(override) and override not in earlier]
    if any(key_of(override) == "experiment" for override in chosen):
        return False
    values = [override for override in run.overrides if not is_choice(override)]
    replaced = set(map(key_of, run.overrides))
    # Another trainer takes the same arguments; another scheduler does not.
    outdated = tuple(f"{key_of(override)}." for override in chosen if key_of(override) != "trainer")
    kept = [each for each in earlier if key_of(each) not in replaced and not key_of(each).startswith(outdated)]
    run.overrides = kept + run.overrides
    base = with_other_choices(stored, earlier, run.overrides) if chosen else stored
    _refuse_unknown(unchecked, base)
    is_typed_in_full = set(filter(is_choice, run.overrides)) <= set(typed_overrides())
    if is_typed_in_full and not chosen and (edited := _edited(stored, run.config, run.overrides)):
        run.remarks.append(
            f"The config files differ from the checkpoint in {listing(edited)}. A resume keeps the checkpoint's "
            "values: give new ones on the command line."
        )
    run.config = lay_over(base, run.config, values)
    return True


def _edited(stored: dict[str, Any], composed: DictConfig, overrides: list[str]) -> list[str]:
    """The keys that no override has set, and that are not as they were."""
    now = composed.copy()
    drop_unfit_keys(now, overrides)
    anchor_paths(now)
    old, typed = dict(leaves(stored)), tuple(f"{key_of(each)}." for each in overrides if not is_choice(each))
    return [
        key
        for key, value in leaves(OmegaConf.to_container(now))
        if old.get(key, value) != value and "${" not in str(value) and not f"{key}.".startswith((*typed, *_SETTLED))
    ]


def _refuse_unknown(keys: list[str], config: dict[str, Any]) -> None:
    """A new key must reach a constructor, which will judge it."""
    for key in keys:
        node: Any = config
        is_judged = key.startswith(("callbacks.", "logger."))
        for part in key.split("."):
            if not isinstance(node, dict):
                break
            is_judged = is_judged or "_target_" in node
            if part not in node and not is_judged:
                raise ValueError(f"The config has no key {key!r}. In place of {part!r} it has: {listing(node)}.")
            node = node.get(part)
