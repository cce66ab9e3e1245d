"""From a config to a Trainer of the Lightning package that the module is built on."""

import difflib
import importlib
import inspect
import re
from collections.abc import Sequence
from typing import Any

from lightning_utilities.core.overrides import is_overridden
from omegaconf import DictConfig, OmegaConf

from .._lightning_private import cluster_of, leave_to_the_command, shard_over_all_devices
from ..recipes._data._base import CaseData
from ..supervision._errors import listing
from ..training._packages import is_a, package_of
from ._config import instantiate
from ._paths import refuse_url
from ._saving import WholeCheckpoints

_OUR_CALLBACKS = r"^deepsup\.(GradientLogger|PerSampleBackward|SampleRanking|SideOutputImages)$"
_OWN_LAUNCH = "trainer.plugins=[{_target_:pytorch_lightning.plugins.environments.LightningEnvironment}]"


def build_trainer(config: DictConfig, module: Any, first: Sequence[Any] = (), last: Sequence[Any] = ()) -> Any:
    """The config's Trainer, with the callbacks ``first`` and ``last`` around the config's own."""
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
    if key := min(options.keys() - known.keys(), default=None):
        nearest = difflib.get_close_matches(key, known, cutoff=0)
        raise ValueError(f"Lightning's Trainer has no argument {key!r}. The nearest are {listing(nearest)}.")

    options.setdefault("logger", _members("logger", build("logger")) or False)
    callbacks = _members("callbacks", build("callbacks")) + (options.get("callbacks") or [])
    callbacks = [callback for callback in callbacks if _is_wanted(callback, config)]
    if (
        options["logger"]
        and "monitor" in config
        and not any(is_a(callback, "LearningRateMonitor") for callback in callbacks)
    ):
        callbacks.append(pl.callbacks.LearningRateMonitor("step"))
    options["callbacks"] = [*first, *callbacks, *last]
    options["enable_checkpointing"] = any(is_a(callback, "Checkpoint") for callback in callbacks)
    if "suggest_integrations" in known:
        options.setdefault("suggest_integrations", False)

    trainer = factory.func(**options)
    leave_to_the_command(trainer)
    _require_a_task_for_each_device(trainer)
    if is_a(trainer.strategy, "ModelParallelStrategy"):
        if any(is_a(callback, "WeightAveraging") for callback in callbacks):
            raise ValueError("Lightning can't average sharded weights. Use trainer=ddp, or leave callbacks=ema out.")
        if (config.get("worst") or config.get("cases")) and trainer.world_size > 1:
            raise ValueError(
                "For worst= and cases=, each rank scores cases by itself, which it can't with sharded weights. "
                "Use trainer=ddp, or leave those out."
            )
        shard_over_all_devices(trainer)
    if type(trainer.strategy.checkpoint_io).__name__ == "TorchCheckpointIO":
        trainer.strategy.checkpoint_io = WholeCheckpoints()
    return trainer


def saves_checkpoints(config: DictConfig) -> bool:
    return config.trainer.get("enable_checkpointing") is not False and not config.trainer.get("fast_dev_run")


def launches_ranks(trainer: Any) -> bool:
    strategy = trainer.strategy
    return strategy.launcher is not None and not strategy.cluster_environment.creates_processes_externally


def has_loader(data: Any, split: str) -> bool:
    base = next(cls for cls in type(data).__mro__ if cls.__name__ == "LightningDataModule")
    is_absent = isinstance(data, CaseData) and not data.has_split(split)
    return bool(is_overridden(f"{split}_dataloader", data, base)) and not is_absent


def _require_a_task_for_each_device(trainer: Any) -> None:
    """Refuse too few SLURM tasks: Lightning starts no ranks there, yet splits the data as if each device had one."""
    nodes, devices = trainer.num_nodes, trainer.num_devices
    if is_a(cluster_of(trainer), "SLURMEnvironment") and (tasks := trainer.world_size) < nodes * devices:
        raise ValueError(
            f"The Trainer has {nodes * devices} devices, but SLURM's task count is {tasks}, so part of the data would "
            f"be left out. Start the command with: srun --nodes={nodes} --ntasks-per-node={devices}"
            + f"\nOr, for this one task to start the other ranks, add: '{_OWN_LAUNCH}'"
            * (nodes == 1)
        )


def _members(group: str, built: dict[str, Any]) -> list[Any]:
    for name, member in built.items():
        if member and isinstance(member, dict | str | int | float):
            raise ValueError(f"{group}.{name} has no _target_. Check its spelling: {group} has {listing(built)}.")
    return [member for member in built.values() if member]


def _is_wanted(callback: Any, config: DictConfig) -> bool:
    if is_a(callback, "EarlyStopping") and callback.monitor is None:
        raise ValueError("Early stopping needs a score, and monitor is null. Add monitor=val/loss monitor_mode=min.")
    if not is_a(callback, "Checkpoint"):
        return True
    if is_a(callback, "ModelCheckpoint"):
        refuse_url("A checkpoint's dirpath", callback.dirpath)
    is_best = getattr(callback, "filename", None) == "best"
    return config.trainer.get("enable_checkpointing") is not False and not (is_best and config.get("monitor") is None)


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
