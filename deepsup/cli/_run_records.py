"""What runs have left in their folders, as far as a comparison needs it."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from ._paths import leaves

ABOUT, ERROR = "about.json", "error.txt"

# These tell repeats of one setting apart, or change no result.
_NO_SETTING = re.compile(
    r"(seed|data\.fold|name|run_dir|ckpt_path|test|surrogate|list_taps|logger\..*|callbacks\.(last|images|ranking)\..*)"
    r"|data\.(num_workers|cache\w*|verify|download)|trainer\.(enable_progress_bar|enable_model_summary|log_every_n_steps)"
)
# These choose the samples or the labels that a score is of.
_SCORED = re.compile(
    r"trainer\.limit_(val|test)_batches"
    r"|data\.(_target_|images|folds|scenes|consensus|ignore_index|label_values|(val|test)_(?!batch_size|workers)\w*)"
    r"|data\.(?!train_)(\w*_)?(root|dir|folder|path|file|label|split|subset)s?"
)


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
    for folder in (each for each in folders if not each.is_dir()):
        raise FileNotFoundError(f"There is no folder {folder}. Give the folder of a sweep, or those of runs.")
    finished, remarks = [], []
    for folder in {each.resolve(): each for top in folders for each in _run_folders(top)}.values():
        if (folder / "scores.json").is_file():
            try:
                finished.append(_read(folder))
            except Exception as error:  # each parser has its own
                remarks.append(f"Unreadable: {folder} ({type(error).__name__} in its config.yaml or its JSON files)")
        elif (folder / ERROR).is_file():
            remarks.append(f"Failed: {folder} ({_text(folder / ERROR).strip().partition(chr(10))[0]})")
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
    about = json.loads(_text(folder / ABOUT)) if (folder / ABOUT).is_file() else {}
    config = dict(
        leaves(about.get("config") or OmegaConf.to_container(OmegaConf.create(_text(folder / "config.yaml"))))
    )
    given = {key: value for key, value in config.items() if value is not None and not _NO_SETTING.fullmatch(key)}
    paths = [key for key in about.get("digests", {}) if not key.startswith("data.train_")]
    data = {key: value for key, value in given.items() if _SCORED.fullmatch(key) or key in paths}
    settings = {key: value for key, value in given.items() if key not in data}
    scores = {
        tag: None if value is None else float(value) for tag, value in json.loads(_text(folder / "scores.json")).items()
    }
    return RunRecord(folder, settings, (config.get("seed"), config.get("data.fold")), data, scores, about)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")
