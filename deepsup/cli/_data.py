"""Which data a config means: to name it beside a score, and to tell it from a checkpoint's."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ._config import resolved
from ._paths import exists, leaves

# How samples are loaded, and how the recipes vary them for training: the validation split stays what it was.
LOADING = re.compile(
    r"batch_size|workers|pin_memory|prefetch|shuffle|drop_last|cache|augment|verify"
    r"|^data\.(download|flip|flip_axes|warp|zoom|zoom_jitter|degrees|shift|brightness)$"
)
_IN_THE_RUN = re.compile(r"\$\{(run_dir|hydra:runtime\.output_dir|hydra:run\.dir)\}")
_FILES_LISTED, _FILES_SAMPLED, _BYTES_SAMPLED = 200_000, 1000, 4096


def paths_in(config: DictConfig) -> dict[str, str]:
    """The data's files and folders, by key."""
    return {
        key: value for key, value in _settings(config).items() if isinstance(value, str) and Path(value).is_absolute()
    }


def digests_of(config: DictConfig) -> dict[str, str]:
    """For each path a digest of the files there, by which data is known again after it has moved."""
    return {key: _digest(Path(path)) for key, path in paths_in(config).items() if exists(path)}


def changed_since(digests: dict[str, str], config: DictConfig) -> list[str]:
    return [key for key, now in (digests_of(config) if digests else {}).items() if digests.get(key, now) != now]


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

    return [key for key in old | new if not LOADING.search(key) and not is_same(key)]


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
    """Of all names, and of the sizes and first bytes of some files that are spread over them."""
    names = list(islice(_files(path), _FILES_LISTED))
    digest = hashlib.sha256(os.fsencode("\n".join(names)))
    for file in (path / name for name in names[:: len(names) // _FILES_SAMPLED + 1]):
        with suppress(OSError):
            if file.is_file():  # not a pipe
                with file.open("rb") as stream:
                    digest.update(b"%d" % file.stat().st_size + stream.read(_BYTES_SAMPLED))
    return digest.hexdigest()


def _files(path: Path) -> Iterator[str]:
    """From ``path``, through links, and without the folders of runs."""
    if path.is_file():
        yield "."
    seen = set()
    for folder, folders, names in os.walk(path, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen and ".starts" not in names
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        inside = Path(folder).relative_to(path).as_posix()
        yield from sorted(f"{inside}/{name}" for name in names if is_new and not name.startswith("."))
