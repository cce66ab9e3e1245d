"""A recipe's table of cases: from a checkpoint, to the ranks that a run launches, and into the run's folder."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from omegaconf import DictConfig

from .._spreadsheet import write_csv
from ..recipes._data import _format_1
from ..recipes._data._base import CaseData, adopt, present_rows, start_after
from ..training._record import read_record
from ._data_identity import changed_since

_FOR_RANKS = "DEEPSUP_CASES"  # a file with the data module's state


def restore_cases(data: Any, config: DictConfig, checkpoint: dict[str, Any] | None) -> None:
    """Give a recipe's data the cases of the checkpoint, or of the rank that launched this one.

    The config is about to ask for its classes, and Lightning would restore it only after ``setup``.
    """
    if not isinstance(data, CaseData):
        return
    if _FOR_RANKS in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
        adopt(data, torch.load(os.environ[_FOR_RANKS], weights_only=True))
    elif checkpoint is not None and _format_1.is_format_1(checkpoint):
        state = _format_1.state_in(checkpoint)
        has_changed = bool(state) and "data.root" in changed_since(read_record(checkpoint).get("digests", {}), config)
        data.load_state_dict(state and state | {"has_changed": has_changed})
    elif checkpoint is not None:
        data.load_state_dict(checkpoint.get(type(data).__qualname__, {}))
    elif config.get("init_from") is not None and not data.synthetic:
        for state in _states_in(config.init_from):
            start_after(data, state)


def _states_in(file: str) -> list[dict[str, Any]]:
    """The data module's, if the file is a recipe's checkpoint."""
    try:
        parts = torch.load(file, map_location="cpu", weights_only=True, mmap=True).values()
    except Exception:  # weights in another form; a broken file is named when they are loaded
        return []
    return [part for part in parts if isinstance(part, dict) and {"cases", "found"} <= part.keys()]


@contextmanager
def shared_with_ranks(data: Any, *, launches_ranks: bool) -> Iterator[None]:
    """A rank that Lightning launches runs the command anew, and would count the classes in all files again."""
    if not (launches_ranks and isinstance(data, CaseData)) or _FOR_RANKS in os.environ:
        yield
        return
    data.prepare_data()
    with TemporaryDirectory() as folder:
        torch.save(data.state_dict(), file := Path(folder, "cases.pt"))
        os.environ[_FOR_RANKS] = str(file)
        try:
            yield
        finally:
            del os.environ[_FOR_RANKS]


def write_cases(data: Any, folder: Path) -> None:
    if isinstance(data, CaseData) and not data.synthetic:
        write_csv(folder / "cases.csv", ["name", "split", "group"], (row[:3] for row in present_rows(data)))


def held_out_digests(data: Any) -> dict[str, str]:
    """A digest of each held-out split's images and labels. Runs whose scores compare have the same."""
    contents: dict[str, list[str]] = {}
    for row in present_rows(data) if isinstance(data, CaseData) else ():
        contents.setdefault(row.split, []).append(row.image + row.labels)
    contents.pop("train", None)
    return {split: hashlib.sha256("".join(sorted(each)).encode()).hexdigest() for split, each in contents.items()}
