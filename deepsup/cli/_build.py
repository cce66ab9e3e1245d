"""From a config to data and module."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf, open_dict

from ..recipes._data._base import CaseData
from ..supervision._inputs import call
from ..supervision._nested import as_arguments
from ..training._batches import only_labels
from ..training._module import ModuleMixin
from ..training._packages import is_a
from ._config import escaped, instantiate
from ._stored_cases import restore_cases

_PARTS = ("criterion", "model", "optimizer", "scheduler")


def build(config: DictConfig, checkpoint: dict[str, Any] | None = None) -> tuple[Any, Any]:
    """The seeded data module and LightningModule. A recipe's data takes its cases from the ``checkpoint``."""
    combine = config.criterion.get("combine") if config.get("criterion") else None
    if combine and "shape" in combine and combine.shape is None:
        combine.shape = _count_heads(config, checkpoint)
    if config.seed is not None:
        pl.seed_everything(config.seed, workers=True, verbose=False)
    data = build_data(config)
    restore_cases(data, config, checkpoint)
    if isinstance(data, CaseData) and config.data.get("ignore_index", 0) is None:
        config.data.ignore_index = getattr(data, "ignore_index", None)  # what the data set implies
    return data, build_module(config)


def _count_heads(config: DictConfig, checkpoint: dict[str, Any] | None) -> int:
    config = config.copy()
    with open_dict(config):
        config.criterion.combine = None
    data, module = build(config, checkpoint)
    arguments, targets = first_batch(module, data)
    return len(module.criterion.breakdown(call(module, arguments), targets).weights)


def build_data(config: DictConfig) -> Any:
    """The data module. From now on ``${from_data:name}`` reads its attributes."""
    data = instantiate(config.data, _convert_="all")
    if not is_a(data, "LightningDataModule"):
        raise TypeError(f"data must be a LightningDataModule, but is a {type(data).__name__}. Set data._target_.")
    OmegaConf.register_new_resolver("from_data", lambda name: getattr(data, name), replace=True)
    return data


def facts_of(data: Any, config: DictConfig) -> dict[str, Any]:
    """What the config takes from the data module, as plain data."""
    names = re.findall(r"\$\{from_data:(\w+)\}", OmegaConf.to_yaml(config))
    return {name: _fact(data, name) for name in names}


def check_facts(data: Any, trained_on: dict[str, Any]) -> None:
    """Refuse data whose classes or keypoints, say, are not those that the network was built for."""
    for name, before in trained_on.items():
        if hasattr(data, name) and (now := _fact(data, name)) != before:
            raise ValueError(
                f"The checkpoint was trained with {name}={before}, but this data has {now}. "
                "Use data with the same labels, in the same order."
                + " If it only lacks a class, state them in data.num_classes or data.label_values."
                * (name == "num_classes")
            )


def _fact(data: Any, name: str) -> Any:
    return OmegaConf.to_container(OmegaConf.create([escaped(getattr(data, name))]), resolve=True)[0]  # type: ignore[index]


def build_module(config: DictConfig) -> Any:
    """The LightningModule: ``model`` itself if that is one, and else ``module`` around it."""
    node, parts = _module_and_parts(config)
    built = {part: instantiate(config[part], _convert_="all") for part in parts if config.get(part)}
    factory = instantiate(node, _convert_="all", _partial_=True)
    # A key that is null says nothing, and a subclass may be older than it.
    options = {key: value for key, value in factory.keywords.items() if value is not None or _takes(node, key)}
    return factory.func(*factory.args, **options, **built)


def unused_groups(config: DictConfig) -> list[str]:
    """The configs that the module has no argument for."""
    node, parts = _module_and_parts(config)
    unused = [part for part in _PARTS if part not in parts and part not in node and config.get(part) is not node]
    has_options = any(value is not None for key, value in config.module.items() if key != "_target_")
    return unused + ["module"] * (node is config.model and has_options)


def _module_and_parts(config: DictConfig) -> tuple[DictConfig, list[str]]:
    node = config.model if _is_module(config.model) else config.module
    if not _is_module(node):
        raise TypeError(f"{node.get('_target_')} is no subclass of deepsup.DeepSupervisionModule. Derive it from that.")
    offered = [part for part in _PARTS if part not in node and config.get(part) is not node]
    return node, [part for part in offered if _takes(node, part)]


def _takes(node: DictConfig, key: str) -> bool:
    parameters = inspect.signature(get_object(node._target_)).parameters
    return key in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def first_batch(module: Any, data: Any) -> tuple[tuple[Any, ...], Any]:
    """The arguments of ``forward`` and the targets, of one training batch."""
    data.prepare_data()
    data.setup("fit")
    inputs, targets = module.split_batch(next(iter(data.train_dataloader())))
    return as_arguments(inputs), only_labels(targets, module.criterion)


def _is_module(node: Any) -> bool:
    target = get_object(node._target_) if isinstance(node, Mapping) and "_target_" in node else None  # type: ignore[attr-defined]
    return isinstance(target, type) and issubclass(target, ModuleMixin)
