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
from omegaconf.errors import InterpolationResolutionError

from ._paths import exists, leaves

# How samples are loaded: the cases and their preparation stay what they were.
_LOADING = {"num_workers", "pin_memory", "prefetch_factor", "persistent_workers", "shuffle", "drop_last", "download"}
_LOADING |= {f"{split}batch_size" for split in ("", "train_", "val_", "test_", "eval_")}
_LOADING |= {"cache", "cache_rate", "verify"}
_AUGMENTING = {"augment", "flip", "flip_axes", "warp", "crop", "zoom", "zoom_jitter", "degrees", "shift", "brightness"}
# A recipe's table of cases shows whether these have changed anything.
_CHOOSING = {"root", "val_root", "test_root", "images", "labels", "val_labels", "test_labels", "fold", "folds", "group"}
_IN_THE_RUN = re.compile(r"\$\{(run_dir|hydra:runtime\.output_dir|hydra:run\.dir)\}")
_OPEN = object()  # a value that the data will give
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


def only_loads(key: str, target: object) -> bool:
    """Whether this key of the data module ``target`` changes nothing that validation gets."""
    return key.split(".")[1] in _LOADING | (_AUGMENTING if _is_a_recipes(target) else set())


def differences(before: DictConfig, digests: dict[str, str], now: DictConfig) -> list[str]:
    """The keys that make the data, the network or the criterion other than they were."""
    old, new = (
        {key: value for group in ("data", "model", "criterion") for key, value in _settings(config, group).items()}
        for config in (before, now)
    )
    paths, target = paths_in(now), new.get("data._target_")
    has_table = _is_a_recipes(target) and any(old.get(f"data.{key}") for key in ("root", "val_root"))

    def is_same(key: str) -> bool:
        group, name, *_ = key.split(".")
        if group == "data" and (only_loads(key, target) or (has_table and name in _CHOOSING and now.data.root)):
            return True
        if key not in paths or not isinstance(old.get(key), str):
            return new.get(key) in (old.get(key), _OPEN)
        if Path(old[key]).resolve() == Path(new[key]).resolve():
            return True
        # While the old folder is there, the new one is more likely a corrected copy.
        return not exists(old[key]) and digests.get(key) == _digest(Path(new[key]))

    return [key for key in old | new if not is_same(key)]


def _is_a_recipes(target: object) -> bool:
    return str(target).startswith("deepsup.recipes.")


def describe(data: Any, config: DictConfig) -> str:
    if getattr(data, "synthetic", False):
        return "synthetic scenes"
    return " ".join([type(data).__name__, *(f"{key}={path}" for key, path in paths_in(config).items())])


def _settings(config: DictConfig, group: str = "data") -> dict[str, Any]:
    """A group's resolved values by dotted key, without paths in the run's folder, such as a cache."""
    settings = {}
    for key, raw in leaves(OmegaConf.to_container(config[group]), group) if config.get(group) else ():
        if "${" not in str(raw):
            settings[key] = raw
        elif not _IN_THE_RUN.search(str(raw)):
            try:
                value = OmegaConf.select(config, key)
                plain = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            except InterpolationResolutionError:
                plain = _OPEN
            settings.update(leaves(plain, key))
    return settings


def _digest(path: Path) -> str:
    """A hash of all file names, and of the sizes and first bytes of some files that are spread over them."""
    names = list(islice(_files(path), _FILES_LISTED))
    digest = hashlib.sha256(os.fsencode("\n".join(names)))
    for file in (path / name for name in names[:: len(names) // _FILES_SAMPLED + 1]):
        with suppress(OSError):
            if file.is_file():  # not a pipe
                with file.open("rb") as stream:
                    digest.update(b"%d" % file.stat().st_size + stream.read(_BYTES_SAMPLED))
    return digest.hexdigest()


def _files(path: Path) -> Iterator[str]:
    """The names of the files below ``path``, through links, and without the folders of runs."""
    if path.is_file():
        yield "."
    seen = set()
    for folder, folders, names in os.walk(path, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen and ".starts" not in names
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        inside = Path(folder).relative_to(path).as_posix()
        yield from sorted(f"{inside}/{name}" for name in names if is_new and not name.startswith("."))
