"""From a config to a Trainer of the Lightning package that the module is built on."""

import difflib
import importlib
import inspect
import re
from typing import Any

from hydra.utils import instantiate
from lightning_utilities.core.overrides import is_overridden
from omegaconf import DictConfig, OmegaConf

from .._lightning_private import shard_over_all_devices
from ..supervision._errors import listing
from ..training._packages import is_a, package_of
from ._checkpoints import write_safely

_OUR_CALLBACKS = r"^deepsup\.(GradientLogger|PerSampleBackward|SideOutputImages)$"


def build_trainer(config: DictConfig, module: Any, *own_callbacks: Any) -> Any:
    package = package_of(module)
    pl = importlib.import_module(package)
    if "monitor_mode" in config and config.monitor_mode is None:
        config = config.copy()
        config.monitor_mode = "min"

    def build(group: str, **extra: Any) -> Any:
        node = OmegaConf.to_container(config[group], resolve=True) if config.get(group) else {}
        return instantiate({"built": _retarget(node, package) | extra}, _convert_="all")["built"]

    factory = build("trainer", _partial_=True)
    options, known = dict(factory.keywords), inspect.signature(pl.Trainer).parameters
    for key in options.keys() - known.keys():
        nearest = difflib.get_close_matches(key, known, cutoff=0)
        raise ValueError(f"Lightning's Trainer has no argument {key!r}. The nearest are {listing(nearest)}.")

    callbacks = [callback for callback in build("callbacks").values() if callback] + (options.get("callbacks") or [])
    keeps_best = config.get("monitor") is not None
    callbacks = [c for c in callbacks if keeps_best or getattr(c, "filename", None) != "best"]
    others = [callback for callback in callbacks if not is_a(callback, "Checkpoint")]
    options["enable_checkpointing"] = options.get("enable_checkpointing", True) is not False and others != callbacks
    options["callbacks"] = [*(callbacks if options["enable_checkpointing"] else others), *own_callbacks]
    options.setdefault("logger", [logger for logger in build("logger").values() if logger] or False)
    if "suggest_integrations" in known:
        options.setdefault("suggest_integrations", False)

    trainer = factory.func(**options)
    strategy = trainer.strategy
    if is_a(strategy, "ModelParallelStrategy"):
        shard_over_all_devices(trainer)
    if type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO":
        strategy.checkpoint_io.save_checkpoint = write_safely
    return trainer


def has_loader(data: Any, split: str) -> bool:
    base = next(cls for cls in type(data).__mro__ if cls.__name__ == "LightningDataModule")
    return bool(is_overridden(f"{split}_dataloader", data, base))


def _retarget(node: Any, package: str) -> Any:
    """The config with Lightning's classes, and our callbacks, taken from ``package``."""
    if isinstance(node, list):
        return [_retarget(item, package) for item in node]
    if not isinstance(node, dict) or package == "pytorch_lightning":
        return node
    node = {key: _retarget(value, package) for key, value in node.items()}
    if "_target_" in node:
        target = re.sub(r"^pytorch_lightning\.", f"{package}.", node["_target_"])
        node["_target_"] = re.sub(_OUR_CALLBACKS, r"deepsup.lightning.\1", target)
    return node
