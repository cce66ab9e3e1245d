"""Every use of a private part of Lightning or torchmetrics, each with its reason.

``tests/test_private.py`` tries them on an upgrade. This file imports neither library.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock


def trainer_of(module: Any) -> Any:
    """The module's Trainer or ``None``; ``module.trainer`` raises without one."""
    return module._trainer


def restart_train_loader(trainer: Any) -> None:
    """On a resume, Lightning starts the loader before the epoch's number and the random state are back."""
    loop = trainer.fit_loop
    if (fetcher := loop._data_fetcher) and (loop.is_resuming or loop.epoch_loop.restarting):
        iter(fetcher)


def running_loaders(trainer: Any) -> list[Any]:
    """The loaders of the running validation or test, by ``dataloader_idx``, whatever they were nested in."""
    loaders: list[Any] = trainer._active_loop._combined_loader.flattened
    return loaders


def as_the_loop_would(module: Any, batch: Any, dataloader_idx: int) -> Any:
    """A batch from a loader, cast and moved through the same hooks as any other."""
    trainer = module.trainer
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def logged_step(trainer: Any) -> int:
    """The step under which Lightning files what ``self.log`` got in validation or testing."""
    step: int = trainer.fit_loop.epoch_loop._batches_that_stepped
    return step


def syncs_batch_norm(trainer: Any) -> bool:
    """The Trainer does not show its argument ``sync_batchnorm``."""
    return trainer.strategy._layer_sync is not None


def last_saved_step(checkpoint_callback: Any) -> int | None:
    """The step of a ModelCheckpoint's last file."""
    return getattr(checkpoint_callback, "_last_global_step_saved", None)


def shard_over_all_devices(trainer: Any) -> None:
    """``ModelParallelStrategy``'s ``data_parallel_size="auto"`` counts the nodes only."""
    strategy = trainer.strategy
    if (strategy._data_parallel_size, strategy._tensor_parallel_size) == ("auto", 1):
        strategy._data_parallel_size = trainer.num_nodes * trainer.num_devices


def config_of_lightning_cli(package: str) -> dict[str, Any] | None:
    """While LightningCLI makes a module: its parsed arguments, as plain data."""
    mixin = importlib.import_module(f"{package}.core.mixins.hparams_mixin")
    config: dict[str, Any] | None = mixin._given_hyperparameters.get()
    return config


def store_for_loading(checkpoint: dict[str, Any], config: dict[str, Any]) -> None:
    """Under the older key that ``load_from_checkpoint`` reads too.

    Under ``hyper_parameters``, LightningCLI would let it override the command line of a resume, in silence.
    """
    checkpoint["hparams"] = config


@contextmanager
def allowed_by_fabric() -> Iterator[None]:
    """Under mixed precision, Fabric's hooks refuse any pass but ``fabric.backward``, which a probe can't use."""
    with ExitStack() as stack:
        for name in ("lightning_fabric.wrappers", "lightning.fabric.wrappers"):
            if name in sys.modules:
                stack.enter_context(mock.patch.object(sys.modules[name], "_in_fabric_backward", True, create=True))
        yield


def tracking_uri(mlflow_logger: Any) -> str:
    """Where an ``MLFlowLogger`` stores its runs."""
    return str(mlflow_logger._tracking_uri)


def reductions_of(metric: Any) -> dict[str, Callable[..., Any] | None]:
    """How each state of a metric is merged. ``merge_state`` refuses every metric with ``full_state_update``."""
    reductions: dict[str, Any] = metric._reductions
    return reductions


def leave_to_the_command(trainer: Any) -> None:
    """Turn off what Lightning does by itself on a cluster, for which it has no argument.

    Its signal handlers save and broadcast in the middle of a step, and where no checkpoint is given it loads any
    ``hpc_ckpt_N.ckpt`` that lies about.
    """
    vars(trainer._signal_connector)["register_signal_handlers"] = _nothing
    vars(trainer._checkpoint_connector)["_select_ckpt_path"] = _as_given


def _nothing() -> None:
    pass


def _as_given(stage: str, ckpt_path: Any, **_: Any) -> Any:
    return ckpt_path


def cluster_of(trainer: Any) -> Any:
    """The cluster environment, which a strategy for one device does not show."""
    return trainer._accelerator_connector.cluster_environment


def reopen_last_epoch(checkpoint: dict[str, Any]) -> None:
    """With ``max_steps`` set, a resume runs the end of the checkpoint's epoch again, and would count it twice."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_progress", {})
    for counts in progress.values():
        if counts["ready"] == counts["started"] == counts["processed"] > 0:
            counts["completed"] = counts["processed"] = counts["processed"] - 1
