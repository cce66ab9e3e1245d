"""The module's own callback. Its work stays done when a subclass overrides a hook and forgets ``super()``."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import local_shard
from ...migration._resume import drop_best_scores, has_new_meaning, regroup_tied_parameters
from ...supervision._criterion import DeepSupervisionLoss, engine_of
from ...supervision._engine import Step
from ...supervision._errors import listing
from ...supervision._ranks import from_every_rank, this_rank_only
from .._optimizers import Schedule
from .._packages import ModuleBase, Trainer
from .._record import read_record, write_record
from ..metrics._by_sample import losses_by_sample
from ..metrics._evaluation import Evaluation, log_results, refuse_monitoring_the_loss
from ..metrics._loader_scores import MetricSettings
from ._criterion_callback import CriterionCallback
from ._curves import Curves
from ._dashboard import lay_out_charts
from ._progress import Progress
from ._resuming import Resuming


class BookkeepingMixin(CriterionCallback):
    """Passes Lightning's hooks on to its parts: ``Curves``, ``Evaluation``, ``Progress`` and ``Resuming``.

    Args:
        settings: How the module wants a stage scored.
        score_batch: The module's validation of one batch, with its index and its loader's, if it can run alone.
        take_schedule: The module's schedule, once the Trainer has it.
    """

    def __init__(
        self,
        settings: Callable[[str], MetricSettings],
        score_batch: Callable[..., Any] | None,
        take_schedule: Callable[[], Schedule | None],
    ) -> None:
        self.evaluation = Evaluation("val", settings)
        self._settings, self._score_batch, self._take_schedule = settings, score_batch, take_schedule
        self._optimized: DeepSupervisionLoss | None = None
        self._patches = ExitStack()

    def setup(self, trainer: Trainer, pl_module: ModuleBase, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._curves, self._resuming = Curves(trainer), Resuming(trainer)
        self._in_backward = False
        self._outdated: Callable[[str], bool] | None = None  # whether a resumed run's tag has changed its meaning
        if stage == "fit":
            lay_out_charts(trainer)
            self._resuming.install(self._patches)

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._progress = Progress(trainer, self._take_schedule())
        self._resuming.start_training()
        if self._outdated is not None:
            drop_best_scores(trainer, self._outdated)
            self._outdated = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: ModuleBase, batch: Any, batch_idx: int) -> None:
        self._resuming.start_batch()
        self._step = trainer.global_step
        self._progress.start_batch(batch_idx)
        self._watch()

    def on_before_backward(self, trainer: Trainer, pl_module: ModuleBase, loss: Tensor) -> None:
        self._in_backward = True
        self._curves.add_backward(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._in_backward = False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: ModuleBase, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._unwatch()
        self._curves.end_batch(self._step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._curves.read()
        if callable(step := getattr(self._criterion.combine, "step", None)):
            step()

    def on_exception(self, trainer: Trainer, pl_module: ModuleBase, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        if getattr(self, "_in_backward", False) and type(exception) in (RuntimeError, TypeError) and exception.args:
            hint = "The backward pass failed. deepsup.check, or deepsup-check, finds the place and names the fix."
            exception.args = (f"{exception.args[0]}\n{hint}", *exception.args[1:])

    def _join(self, criterion: DeepSupervisionLoss) -> AbstractContextManager[Any]:
        self._progress.tell(criterion)
        if self._optimized is not criterion:
            self._optimized = criterion
            _check_optimized(self._trainer, criterion)
        return super()._join(criterion)

    def _release(self) -> None:
        super()._release()
        self._patches.close()

    def _on_step(self, step: Step) -> None:
        if step.learns:
            self._curves.add_call(self._step, step.breakdown)

    # Validation and testing

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._curves.read()
        self.evaluation = Evaluation("val", self._settings)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._resuming.end_validation()
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        log_results(pl_module, self.evaluation.results(len(batches)))

    def on_validation_end(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        if trainer.state.fn == "fit" and self.evaluation.by_head and "val/loss" not in trainer.callback_metrics:
            refuse_monitoring_the_loss(trainer)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self.evaluation = Evaluation("test", self._settings)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        log_results(pl_module, self.evaluation.results(len(trainer.num_test_batches)))

    def score_alone(self, batch: Any) -> dict[str, float]:
        """The losses and validation metrics of a batch of one, with nothing logged and no other rank."""
        if self._score_batch is None:
            raise ValueError("Single cases can't be scored behind a validation_step of your own.")
        settings, steps = self._settings("val")._replace(heads=(), on_computed=lambda *_: None), list[Step]()
        before, self.evaluation = self.evaluation, Evaluation("val", lambda _: settings)
        try:
            with this_rank_only(), engine_of(self._criterion).listening(steps.append):
                with self._trainer.precision_plugin.val_step_context():
                    self._score_batch(batch, -1, 0)
                results = self.evaluation.results(1)
        finally:
            self.evaluation = before
        scores = {
            tag.removeprefix("val/"): value
            for tag, value in results.items()
            if tag.startswith("val/") and tag != "val/loss"
        }
        if not steps or not steps[0].scores:
            return scores
        main, losses = losses_by_sample(steps[0])
        return {
            "loss": main.mean().item(),
            **scores,
            **{f"loss/{name}": each.mean().item() for name, each in losses.items()},
        }

    # Checkpoints

    def on_save_checkpoint(self, trainer: Trainer, pl_module: ModuleBase, checkpoint: dict[str, Any]) -> None:
        # After an exception the other ranks may be gone.
        with this_rank_only() if trainer.interrupted else nullcontext():
            self._curves.read()
            _refuse_nan_weights(pl_module)
            write_record(checkpoint, **self._resuming.fields())

    def on_load_checkpoint(self, trainer: Trainer, pl_module: ModuleBase, checkpoint: dict[str, Any]) -> None:
        record = read_record(checkpoint)
        if trainer.state.fn == "fit" and record.get("format") == 1:
            self._outdated = partial(has_new_meaning, record, self._criterion, self._settings("val"))
            regroup_tied_parameters(checkpoint, pl_module, self._criterion)
        if trainer.state.fn == "fit":
            self._resuming.load(checkpoint, record)
        if trainer.state.fn != "fit" and "current_model_state" in checkpoint:
            # After a fit, WeightAveraging would load the raw weights here, for a test that swaps no average in.
            checkpoint["current_model_state"] = checkpoint["state_dict"]


def _check_optimized(trainer: Trainer, criterion: DeepSupervisionLoss) -> None:
    optimized = {p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]}
    if left_out := [name for name, p in criterion.named_parameters() if p.requires_grad and p not in optimized]:
        engine_of(criterion).warn(
            f"The criterion's parameters {listing(left_out)} are in no optimizer, so they will not learn. "
            "Pass self.parameters() in configure_optimizers, or freeze them."
        )


def _refuse_nan_weights(module: ModuleBase) -> None:
    shards = list(map(local_shard, module.parameters()))
    if any(from_every_rank(bool(shards) and bool(torch.stack([p.isnan().any() for p in shards]).any()))):
        raise FloatingPointError(
            f"The weights hold NaN at step {module.trainer.global_step}, so they are not saved; the checkpoints so "
            "far are good. Add GradientLogger to find the module whose gradient fails."
        )
