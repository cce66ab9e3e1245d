"""Every use of a private part of Lightning or torchmetrics, each with its reason.

``tests/test_private.py`` tries them on an upgrade. This file imports neither library.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock


def trainer_of(module: Any) -> Any:
    """The module's Trainer or ``None``; ``module.trainer`` raises without one."""
    return module._trainer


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
    """LightningCLI's parsed arguments as plain data, while it makes a module; else ``None``."""
    mixin = importlib.import_module(f"{package}.core.mixins.hparams_mixin")
    config: dict[str, Any] | None = mixin._given_hyperparameters.get()
    return config


def store_for_loading(checkpoint: dict[str, Any], config: dict[str, Any]) -> None:
    """Store the config under the older key that ``load_from_checkpoint`` reads too.

    Under ``hyper_parameters``, LightningCLI would let it override the command line of a resume, in silence.
    """
    checkpoint["hparams"] = config


@contextmanager
def allowed_by_fabric() -> Iterator[None]:
    """Let a probe run a backward pass: under mixed precision, Fabric refuses any but ``fabric.backward``."""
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


def set_average(weight_averaging: Any, average: Callable[..., Any]) -> None:
    """``EMAWeightAveraging`` takes no ``avg_fn``."""
    weight_averaging._kwargs["avg_fn"] = average


# The fit loop has no hook at these places, and resumes by guessing from its counters where a checkpoint was written.


@contextmanager
def around(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, the method is ``wrapper``, which gets the original first. Several may end in any order."""
    original, is_over = getattr(owner, method), False

    def call(*arguments: Any) -> Any:
        return original(*arguments) if is_over else wrapper(original, *arguments)

    vars(owner)[method] = call
    try:
        yield
    finally:
        is_over, call.original = True, original  # type: ignore[attr-defined]
        while hasattr(outermost := vars(owner).get(method), "original"):
            vars(owner)[method] = outermost.original
        if getattr(vars(owner).get(method), "__self__", None) is owner:
            del vars(owner)[method]


def around_validation(trainer: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """A validation in a fit, from before its loader draws a seed."""
    return around(trainer.fit_loop.epoch_loop.val_loop, "run", wrapper)


def around_epoch_start(trainer: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Where an epoch may make its loaders anew, and calls ``on_train_epoch_start``."""
    return around(trainer.fit_loop, "on_advance_start", wrapper)


def reload_if_due(trainer: Any) -> None:
    """A resume has made the loaders already, from other random numbers than this epoch had."""
    every = trainer.reload_dataloaders_every_n_epochs
    if every and trainer.current_epoch and trainer.current_epoch % every == 0:
        trainer.fit_loop._last_train_dl_reload_epoch = trainer.current_epoch - every


def cycles_short_loaders(trainer: Any) -> bool:
    return bool(trainer.fit_loop._combined_loader._mode == "max_size_cycle")


def around_first_batch(trainer: Any, wrapper: Callable[[Callable[[], None]], None]) -> AbstractContextManager[None]:
    """Where an epoch starts its loaders, after ``on_train_epoch_start``."""
    return around(trainer.fit_loop.epoch_loop, "on_run_start", lambda start, fetcher: wrapper(partial(start, fetcher)))


def after_each_batch(trainer: Any, then: Callable[[], None]) -> AbstractContextManager[None]:
    """Call ``then`` once every callback has had the batch and its values are logged, and before any validation."""

    def advance(original: Callable[[Any], None], fetcher: Any) -> None:
        original(fetcher)
        then()

    return around(trainer.fit_loop.epoch_loop, "advance", advance)


def train_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


class Place(NamedTuple):
    """Where in an epoch a checkpoint was written.

    Attributes:
        batches: Those of the epoch that are done.
        is_last: No more are to come.
        owes_batch_end: What follows a batch, such as a validation, may still be due.
        was_completed: The last batch's hooks had all run.
        owes_plateau: It was written by the last epoch's own end, which steps ``ReduceLROnPlateau`` afterwards.
    """

    batches: int
    is_last: bool
    owes_batch_end: bool
    was_completed: bool
    owes_plateau: bool


def begin_epoch_afresh(checkpoint: dict[str, Any]) -> Place | None:
    """Set the checkpoint's counters to the start of the epoch that is not over."""
    if (loop := checkpoint.get("loops", {}).get("fit_loop")) is None:
        return None
    epochs, progress = dict(loop["epoch_progress"]["current"]), loop["epoch_loop.batch_progress"]
    batches, is_last = dict(progress["current"]), progress["is_last_batch"]
    is_open = epochs["started"] > epochs["processed"]
    was_cut_short = not is_open and not is_last and batches["processed"] > 0  # by max_steps, say
    for counts in loop["epoch_progress"].values():
        counts.update(dict.fromkeys(counts, counts["processed"] - was_cut_short))
    for counts in (progress["total"], progress["current"]):
        counts.update(dict.fromkeys(counts, counts["processed"]))
    if not (is_open or was_cut_short):
        return Place(0, False, False, True, epochs["completed"] < epochs["processed"])
    is_between = batches["ready"] == batches["processed"]
    was_completed = batches["completed"] == batches["processed"]
    return Place(batches["processed"], is_last and is_between, is_open and is_between, was_completed, False)


def forget_restart(trainer: Any) -> None:
    loop = trainer.fit_loop
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each._restarting = False  # under max_steps, the setter would ignore this
        each.reset_restart_stage()


def step_plateau_of_last_epoch(trainer: Any) -> None:
    counts = trainer.fit_loop.epoch_progress.current
    counts.completed -= 1
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    counts.completed += 1


def go_to_batch(trainer: Any, done: int, place: Place, *, is_new_pass: bool) -> None:
    """Set the loop's counters to ``done`` batches of this epoch.

    On a resume, Lightning has started the loaders before the epoch's number and the random state were back.
    """
    progress = trainer.fit_loop.epoch_loop.batch_progress
    for name in ("ready", "started", "processed", "completed"):
        setattr(progress.current, name, done)
        setattr(progress.total, name, getattr(progress.total, name) + done - place.batches)
    progress.is_last_batch = place.is_last
    if is_new_pass:
        iter(trainer.fit_loop._data_fetcher)


def end_batch(trainer: Any, *, validates: bool) -> None:
    loop = trainer.fit_loop.epoch_loop
    loop._skip_next_val = not validates
    loop.on_advance_end(trainer.fit_loop._data_fetcher)
