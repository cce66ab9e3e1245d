"""A run's folder belongs to one run, and to one process at a time."""

import errno
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .._writing import write_whole


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system lifts the lock when this process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as file:
        try:
            os.lockf(file.fileno(), os.F_TLOCK, 0)  # unlike flock, not inherited by workers, which may outlive a kill
        except (OSError, AttributeError) as error:
            if getattr(error, "errno", None) in (errno.EACCES, errno.EAGAIN):
                raise FileExistsError(
                    f"Another process is training in {folder}. Wait for it, or choose another run_dir."
                ) from None
            warnings.warn(f"{folder} can't be locked here, so see to it that no other run uses it.", stacklevel=1)
        yield


def note_start(folder: Path, start: dict[str, Any]) -> None:
    """Which command has run here, so that it finds the folder again."""
    if start not in (earlier := starts_in(folder)):
        write_whole(folder / ".starts", json.dumps([*earlier, start]))


def starts_in(folder: Path) -> list[dict[str, Any]]:
    with suppress(OSError, ValueError):
        return list(json.loads((folder / ".starts").read_text(encoding="utf-8")))
    return []


def neighbours(folder: Path) -> list[Path]:
    """The folders beside this one, and itself."""
    return sorted(path for path in folder.parent.glob("*") if path.is_dir())


def branches(folder: Path) -> list[Path]:
    """The folders that ``unused`` gave to commands that asked for this one."""
    numbered = [path for path in neighbours(folder) if re.fullmatch(rf"{re.escape(folder.name)}_\d+", path.name)]
    return [path for path in numbered if any(start["asked"] == str(folder) for start in starts_in(path))]


def unused(folder: Path) -> Path:
    """A new folder, also when several runs start in the same second."""
    candidate, number = folder, 1
    while True:
        try:
            candidate.mkdir(parents=True)
            return candidate
        except FileExistsError:
            number += 1
            candidate = folder.with_name(f"{folder.name}_{number}")
