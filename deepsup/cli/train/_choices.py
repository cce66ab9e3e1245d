"""Another option of a config group: beside an experiment that was written for its own, or on a resume."""

import inspect
from contextlib import suppress
from typing import Any

from hydra import compose
from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException, MissingConfigException
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf, open_dict

from .._config import key_of

_ABSENT = object()
_PLAIN_MODULE = "deepsup.DeepSupervisionModule"
_BUILT = ("data", "model", "module", "criterion", "optimizer", "scheduler")

_MOVED_BY_BALANCE = {"fade": "criterion.side_share", "anneal": "criterion.side_weight"}


def is_choice(override: str) -> bool:
    key = key_of(override)
    return key in HydraConfig.get().runtime.choices or (key in ("callbacks", "logger") and "{" not in override)


def composed_with(overrides: list[str]) -> Any:
    """The command's config as plain data, with these overrides in place of the typed ones."""
    hydra = HydraConfig.get()
    places = [override for override in hydra.overrides.hydra if key_of(override) == "hydra.searchpath"]
    return OmegaConf.to_container(compose(hydra.job.config_name, [*places, *overrides]))


def drop_unfit_keys(config: DictConfig, overrides: list[str]) -> list[str]:
    """Take out, and list, what the experiment sets for its own option of a group, and the chosen one can't take."""
    choices, typed = list(filter(is_choice, overrides)), set(map(key_of, overrides))
    groups = [group for group in _BUILT if group in map(key_of, choices)]
    if "experiment" not in typed or not groups:
        return []
    try:
        theirs = composed_with([choice for choice in choices if key_of(choice) not in groups])
        own = composed_with([choice for choice in choices if key_of(choice) != "experiment"])
    except ConfigCompositionException:  # the experiment leaves the choice open, or brings the group
        return []
    dropped = []
    with open_dict(config):
        if "model" in groups and typed.isdisjoint(("module", "module._target_")):
            _keep_module(config, theirs.get("module"))
        for group in groups:
            unfit = _parameters(theirs.get(group)) - _parameters(own.get(group)) - set(own.get(group) or ())
            for key in [key for key in config.get(group) or () if key in unfit and f"{group}.{key}" not in typed]:
                del config[group][key]
                dropped.append(f"{group}.{key}")
    return dropped


def refuse_idle_balance(config: DictConfig) -> None:
    """The group writes into the criterion, so keys of its own name, or a number in its place, would undo it unseen."""
    choice = HydraConfig.get().runtime.choices.get("balance") or ""
    key = _MOVED_BY_BALANCE.get(choice, "criterion.combine")
    if "balance" in config:
        raise ValueError(f"balance has no keys of its own. Its settings are under {key}: see --cfg job.")
    if choice in _MOVED_BY_BALANCE and isinstance(value := OmegaConf.select(config, key), int | float) and value:
        raise ValueError(f"{key}={value} would replace balance={choice}. To start from it: {key}.start={value}")


def with_other_choices(stored: dict[str, Any], earlier: list[str], now: list[str]) -> dict[str, Any]:
    """The stored config with the difference that these overrides make, and no other change in the config files."""
    try:
        old, new = (OmegaConf.create(composed_with(overrides)) for overrides in (earlier, now))
    except MissingConfigException as error:
        raise ValueError(f"To choose another group on a resume, give the run's --config-dir again. {error}") from None
    drop_unfit_keys(old, earlier)
    drop_unfit_keys(new, now)
    changed: dict[str, Any] = _changed(stored, OmegaConf.to_container(old), OmegaConf.to_container(new))
    return changed


def _keep_module(config: DictConfig, theirs: dict[str, Any] | None) -> None:
    """A network that brings no module gets the experiment's, which logs the score that the experiment monitors."""
    if theirs and config.module.get("_target_") == _PLAIN_MODULE:
        given: Any = OmegaConf.to_container(config.module)
        config.module = theirs | given | {"_target_": theirs["_target_"]}


def _parameters(node: Any) -> set[str]:
    """The parameters that the node's ``_target_`` names, or hands to a base class that does."""
    names: set[str] = set()
    with suppress(ImportError, KeyError, TypeError, ValueError):
        target = get_object(node["_target_"])
        for function in getattr(target, "__mro__", [target]):
            parameters = inspect.signature(function).parameters
            names |= parameters.keys()
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return names


def _changed(stored: Any, old: Any, new: Any) -> Any:
    if old == new:
        return stored
    if not all(isinstance(node, dict) for node in (stored, old, new)):
        return new
    kept = {key: value for key, value in stored.items() if key in new or key not in old}
    return kept | {key: _changed(stored.get(key, value), old.get(key, _ABSENT), value) for key, value in new.items()}
