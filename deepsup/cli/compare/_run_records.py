"""What runs have left in their folders, as far as a comparison needs it."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from ...recipes._data.files._text import read_text
from ...supervision._errors import first_line, listing
from .._data_identity import only_loads
from .._paths import leaves

ABOUT, ERROR = "about.json", "error.txt"

# These tell repeats of one setting apart, or change no result.
_NO_SETTING = re.compile(
    r"(seed|data\.fold|name|run_dir|ckpt_path|test|surrogate|list_taps|logger\..*|callbacks\.(last|images|ranking)\..*)"
    r"|data\.(num_workers|cache\w*|verify|download)|trainer\.(enable_progress_bar|enable_model_summary|log_every_n_steps)"
)
# These choose the samples or the labels that a score is of.
_SCORED = re.compile(
    r"trainer\.limit_(val|test)_batches"
    r"|data\.(_target_|images|folds|group|scenes|consensus|ignore_index|label_values|(val|test)_(?!batch_size|workers)\w*)"
    r"|data\.(?!train_)(\w*_)?(root|dir|folder|path|file|label|split|subset)s?"
)
_SCORES = re.compile(r"(data|model|module|criterion)\.|monitor|trainer\.(limit_(val|test)_batches|precision|max_)")


class RunRecord(NamedTuple):
    """A finished run.

    Attributes:
        repeat: Its seed and fold.
        data: The settings that say what it was scored on.
        about: Its cost, the digests of its paths, and the like.
    """

    folder: Path
    settings: dict[str, Any]
    repeat: tuple[Any, Any]
    data: dict[str, Any]
    scores: dict[str, float | None]
    about: dict[str, Any]

    @property
    def scored_on(self) -> dict[str, Any]:
        """``data``, with a digest of the files in place of a path."""
        return {key: self.about.get("digests", {}).get(key, value) for key, value in self.data.items()}


def read_runs(folders: Sequence[Path]) -> tuple[list[RunRecord], list[str]]:
    """The finished runs below these folders, in their order, and a line on each of the others."""
    if missing := [each for each in folders if not each.is_dir()]:
        raise FileNotFoundError(f"There is no folder {missing[0]}. Give the folder of a sweep, or those of runs.")
    finished, remarks = [], []
    for folder in {each.resolve(): each for top in folders for each in _run_folders(top)}.values():
        if (folder / "scores.json").is_file():
            try:
                run = _read(folder)
            except (ValueError, TypeError, AttributeError) as error:  # the last two for valid JSON of another form
                remarks.append(f"Unreadable: {folder} ({error})")
                continue
            if changed := run.about.get("rescored_with"):
                remarks.append(f"Left out, as it was scored again with other {listing(changed)}: {folder}")
            else:
                finished.append(run)
        elif (folder / ERROR).is_file():
            remarks.append(f"Failed: {folder} ({read_text(folder / ERROR).strip().partition(chr(10))[0]})")
        else:
            remarks.append(f"Unfinished: {folder}")
    return finished, remarks


def _run_folders(top: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(top, followlinks=True):
        if (
            is_run := ".starts" in names
            or "scores.json" in names
            or ("config.yaml" in names and "checkpoints" in inner)
        ):
            yield Path(folder)
        shown = [] if is_run else [name for name in inner if not name.startswith(".")]
        inner[:] = sorted(shown, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))


def _read(folder: Path) -> RunRecord:
    about = read_about(folder)
    config = dict(leaves(about.get("config") or _parsed(folder / "config.yaml", _from_yaml)))
    given = _given(config)
    paths = [key for key in about.get("digests", {}) if not key.startswith("data.train_")]
    data = {key: value for key, value in given.items() if _SCORED.fullmatch(key) or key in paths}
    settings = {key: value for key, value in given.items() if key not in data}
    scores = {tag: None if x is None else float(x) for tag, x in _parsed(folder / "scores.json", json.loads).items()}
    return RunRecord(folder, settings, (config.get("seed"), config.get("data.fold")), data, scores, about)


def read_about(folder: Path) -> dict[str, Any]:
    return dict(_parsed(folder / ABOUT, json.loads)) if (folder / ABOUT).is_file() else {}


def changes_to_scoring(about: dict[str, Any], config: dict[str, Any], digests: dict[str, str]) -> list[str]:
    """The keys that can change a trained network's scores, or end its run early, and are no longer as in ``about``."""
    known, trained = about.get("digests", {}), about.get("config") or config
    before = _given(dict(leaves(trained))) | known
    now = _given(dict(leaves(config))) | {key: digests.get(key) for key in known}
    before["data.fold"], now["data.fold"] = trained["data"].get("fold"), config["data"].get("fold")
    changed = [key for key in before | now if _SCORES.match(key) and before.get(key) != now.get(key)]
    counts_batches = any(key.startswith("trainer.limit_") for key in now)
    loading = {key for key in changed if key.startswith("data.") and only_loads(key, now.get("data._target_"))}
    return [key for key in changed if key not in loading or (counts_batches and "batch_size" in key)]


def _given(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None and not _NO_SETTING.fullmatch(key)}


def _from_yaml(text: str) -> Any:
    return OmegaConf.to_container(OmegaConf.create(text))


def _parsed(path: Path, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(read_text(path))
    except Exception as error:  # each parser has its own
        raise ValueError(f"{path.name}: {first_line(error)}") from error
