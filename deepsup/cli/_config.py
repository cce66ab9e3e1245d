"""Configs as they are stored, and the command line laid over a stored one."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra.utils
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

_ABSENT = object()
_HYDRAS_FOLDER = re.compile(r"\$\{hydra:(runtime\.output_dir|run\.dir)\}")


def typed_overrides() -> list[str]:
    """The overrides on this job's command line."""
    return list(map(str, OmegaConf.to_container(HydraConfig.get().overrides.task) or ()))  # as typed, unresolved


def typed_in() -> Path:
    """The folder in which the command was typed."""
    return Path(HydraConfig.get().runtime.cwd) if HydraConfig.initialized() else Path.cwd()


def is_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def sweep_folder() -> Path | None:
    job = HydraConfig.get()
    return Path(job.runtime.output_dir).parents[len(Path(str(job.sweep.subdir)).parts) - 1] if is_sweep() else None


def as_text(value: object) -> str:
    """What a config must hold to give back this very text."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))


def from_text(value: str) -> str:
    """The inverse of ``as_text``."""
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", value)


def escaped(value: Any) -> Any:
    """Plain data with ``as_text`` of each string."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(escaped, value))
    return as_text(value) if isinstance(value, str) else value


def instantiate(node: Any, **options: Any) -> Any:
    """Hydra's, for a config or for plain data that is resolved already. Text that holds ``${`` stays text."""
    plain = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    # Hydra resolves the config in place, and once more as it reads each value.
    return hydra.utils.instantiate(escaped(escaped(plain)), **options)


def resolved(config: DictConfig, group: str) -> Any:
    return OmegaConf.to_container(config[group], resolve=True) if config.get(group) else None


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def as_plain(node: Any) -> Any:
    """Dicts and lists that need no resolver. References to other keys stay, so that a moved run follows them."""
    raw: Any = OmegaConf.to_container(node)
    for key in raw if isinstance(raw, dict) else range(len(raw)):
        if isinstance(raw[key], dict | list):
            raw[key] = as_plain(node[key])
        elif isinstance(raw[key], str) and re.search(r"(?<!\\)\$\{(?!oc\.select:data\.)[\w.]+:", raw[key]):
            value = node[key]
            raw[key] = escaped(OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value)
    return raw


def follow_run_dir(node: Any) -> None:
    """Let ``${hydra:runtime.output_dir}`` and ``${hydra:run.dir}`` mean the run's folder, wherever that comes to be."""
    raw: Any = OmegaConf.to_container(node)
    for key, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(value, dict | list):
            follow_run_dir(node[key])
        elif isinstance(value, str) and _HYDRAS_FOLDER.search(value):
            node[key] = _HYDRAS_FOLDER.sub("${run_dir}", value)


def lay_over(stored: dict[str, Any], composed: DictConfig, overrides: Sequence[str]) -> DictConfig:
    """The stored config with what these overrides set in the composed one."""
    config = OmegaConf.create(stored)
    raw = OmegaConf.create(OmegaConf.to_container(composed))
    for override in overrides:
        key = key_of(override)
        parent, _, last = key.rpartition(".")
        if parent and key.partition(".")[0] not in config:
            raise ValueError(f"The checkpoint's config has no key {key!r}. It has: {', '.join(map(str, config))}.")
        if override.startswith("~"):
            (OmegaConf.select(config, parent) if parent else config).pop(last, None)
            continue
        source: Any = OmegaConf.to_container(OmegaConf.select(raw, parent) if parent else raw)
        if (value := source.get(last, _ABSENT)) is not _ABSENT:
            OmegaConf.update(config, key, value, merge=False)
    return config
