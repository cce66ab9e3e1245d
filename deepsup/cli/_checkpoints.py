"""Checkpoint files, read with a clear word on what is wrong."""

import pickle
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..supervision._errors import listing
from ..training._record import read_record


def newest_in(*run_dirs: Path) -> Path | None:
    """The checkpoint written last in these runs' folders."""
    files = [file for folder in run_dirs for file in (folder / "checkpoints").glob("[!.]*.ckpt")]
    newest = max(files, key=lambda file: (file.stat().st_mtime_ns, file.name), default=None)
    if newest is not None and newest.name != "last.ckpt" and (last := newest.with_name("last.ckpt")).exists():
        # Copying a folder resets its times, so these two are compared by what they hold.
        return max(last, newest, key=lambda file: read(file)["global_step"])
    return newest


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint at {path}. A run keeps them in <run_dir>/checkpoints.")
    check_sums(path)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError, KeyError, IndexError) as error:
        if isinstance(error, pickle.UnpicklingError) and (objects := _objects_in(path)):
            raise ValueError(
                f"{path} holds Python objects ({listing(objects)}), so it can't be loaded weights-only. Keep modules, "
                "configs and paths out of save_hyperparameters(). To start a run from its weights, give it as "
                "init_from=."
            ) from error
        raise ValueError(f"{path} is cut short or is no checkpoint. Copy it again, or use another one.") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ValueError(
            f"{path} is not a Lightning checkpoint. Give one that a training run wrote, or use init_from=."
        )
    read_record(checkpoint)
    return checkpoint


def check_sums(path: Path) -> None:
    """Torch writes a checksum for each tensor, and reads none."""
    try:
        with zipfile.ZipFile(path) as archive:
            has_sums = any(each.CRC for each in archive.infolist())  # torch can be told to leave them out
            damaged = archive.testzip() if has_sums else None
    except zipfile.BadZipFile:  # another format, or cut short, which loading shows
        return
    if damaged is not None:
        raise ValueError(
            f"{path} is damaged: its part {damaged} fails its checksum. Copy it again, or use another one."
        )


def _objects_in(path: Path) -> list[str]:
    with suppress(ValueError, RuntimeError, pickle.UnpicklingError):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return []


def load_into(module: Any, checkpoint: dict[str, Any], path: Path) -> None:
    """Load the weights. Another model's are refused in a few lines, rather than in one for each tensor."""
    mine, theirs = module.state_dict(), checkpoint["state_dict"]
    resized = [
        key
        for key, value in mine.items()
        if key in theirs
        and isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and value.shape != theirs[key].shape
    ]
    differences = {
        "missing": [key for key in mine if key not in theirs],
        "unknown": [key for key in theirs if key not in mine],
        "of another shape": resized,
    }
    found = [f"{len(keys)} {kind} (such as {listing(keys[:2])})" for kind, keys in differences.items() if keys]
    if found:
        raise ValueError(
            f"{path} is the checkpoint of another model. Of its tensors, {'; '.join(found)}. "
            "Leave model and criterion as they were in its run, or start a new run from it with init_from=."
        )
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(theirs)
