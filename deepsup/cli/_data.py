"""Which data a config means: to name it beside a score, and to tell it from a checkpoint's."""

import hashlib
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ._config import resolved
from ._paths import exists, leaves

# How samples are loaded, and how the recipes vary them for training: the validation split stays what it was.
_LOADING = re.compile(
    r"batch_size|workers|pin_memory|prefetch|shuffle|drop_last|cache|augment|verify"
    r"|^data\.(download|flip|flip_axes|warp|zoom|zoom_jitter|degrees|shift|brightness)$"
)
_IN_THE_RUN = re.compile(r"\$\{(run_dir|hydra:runtime\.output_dir|hydra:run\.dir)\}")
_FILES_SAMPLED, _BYTES_SAMPLED = 500, 4096


def paths_in(config: DictConfig) -> dict[str, str]:
    """The data's files and folders, by key."""
    return {
        key: value for key, value in _settings(config).items() if isinstance(value, str) and Path(value).is_absolute()
    }


def digests_of(config: DictConfig) -> dict[str, str]:
    """For each path a digest of the first files there, by which data is known again after it has moved."""
    return {key: _digest(Path(path)) for key, path in paths_in(config).items() if exists(path)}


def changed_since(digests: dict[str, str], config: DictConfig) -> list[str]:
    return [key for key, digest in digests_of(config).items() if digests.get(key, digest) != digest]


def differences(before: DictConfig, digests: dict[str, str], now: DictConfig) -> list[str]:
    """The keys that make the data other than it was."""
    old, new, paths = _settings(before), _settings(now), paths_in(now)

    def is_same(key: str) -> bool:
        if key not in paths or not isinstance(old.get(key), str):
            return old.get(key) == new.get(key)
        if Path(old[key]).resolve() == Path(new[key]).resolve():
            return True
        # While the old folder is there, the new one is more likely a corrected copy.
        return not exists(old[key]) and digests.get(key) == _digest(Path(new[key]))

    return [key for key in old | new if not _LOADING.search(key) and not is_same(key)]


def describe(data: Any, config: DictConfig) -> str:
    if getattr(data, "synthetic", False):
        return "synthetic scenes"
    return " ".join([type(data).__name__, *(f"{key}={path}" for key, path in paths_in(config).items())])


def _settings(config: DictConfig) -> dict[str, Any]:
    """Without what follows the run's folder, such as a cache in it."""
    raw = dict(leaves(OmegaConf.to_container(config.data), "data"))
    settings = leaves(resolved(config, "data"), "data")
    return {key: value for key, value in settings if not _IN_THE_RUN.search(str(raw.get(key)))}


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for file in islice(_files(path), _FILES_SAMPLED):
        try:
            with file.open("rb") as stream:
                digest.update(
                    os.fsencode(f"{file.relative_to(path)} {file.stat().st_size}") + stream.read(_BYTES_SAMPLED)
                )
        except OSError:
            continue
    return digest.hexdigest()


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        shown = sorted(name for name in names if not name.startswith("."))
        yield from filter(Path.is_file, (Path(folder, name) for name in shown[:: len(shown) // 50 + 1]))
