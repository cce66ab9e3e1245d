"""Configs as they are stored, and the command line laid over a stored one."""

import re
from collections.abc import Sequence
from typing import Any

from hydra import compose
from hydra.core.hydra_config import HydraConfig
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, ListConfig, OmegaConf

_ABSENT = object()


def typed_overrides() -> list[str]:
    """The overrides on this job's command line."""
    return list(HydraConfig.get().overrides.task)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def as_plain(node: Any) -> Any:
    """Dicts and lists that need no resolver. References to other keys stay, so that a moved run follows them."""
    raw: Any = OmegaConf.to_container(node)
    for key in raw if isinstance(raw, dict) else range(len(raw)):
        if isinstance(raw[key], dict | list):
            raw[key] = as_plain(node[key])
        elif isinstance(raw[key], str) and re.search(r"\$\{[\w.]+:", raw[key]):
            value = node[key]
            raw[key] = (
                OmegaConf.to_container(value, resolve=True) if isinstance(value, DictConfig | ListConfig) else value
            )
    return raw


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


def with_other_choices(stored: dict[str, Any], earlier: list[str], now: list[str]) -> dict[str, Any]:
    """The stored config with the difference that these overrides make, and no other change in the config files."""
    name = HydraConfig.get().job.config_name
    try:
        old, new = (OmegaConf.to_container(compose(name, overrides)) for overrides in (earlier, now))
    except MissingConfigException as error:
        raise ValueError(f"To choose another group on a resume, give the run's --config-dir again. {error}") from None
    changed: dict[str, Any] = _changed(stored, old, new)
    return changed


def _changed(stored: Any, old: Any, new: Any) -> Any:
    if old == new:
        return stored
    if not all(isinstance(node, dict) for node in (stored, old, new)):
        return new
    kept = {key: value for key, value in stored.items() if key in new or key not in old}
    return kept | {key: _changed(stored.get(key, value), old.get(key, _ABSENT), value) for key, value in new.items()}
