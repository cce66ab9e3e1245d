"""The module's own callback. Its work stays done when a subclass overrides a hook and forgets ``super()``."""

import warnings
from contextlib import nullcontext
from itertools import product
from typing import Any

import torch

from ..supervision._criterion import Breakdown
from ..supervision._errors import listing
from ..supervision._ranks import from_every_rank, this_rank_only
from ._curves import Curves
from ._optimizers import total_steps
from ._packages import CriterionCallback, ModuleBase, Trainer
from ._record import random_state, read_record, set_random_state, write_record
from ._scores import Scores
from ._setups import logs_after

_MOST_UNREAD = 200  # batches whose losses may wait on a GPU, however rarely the Trainer logs


class KeeperMixin(CriterionCallback):
    """Logs the curves and scores, moves the weights, stops on NaN, and makes a resume exact."""

    def setup(self, trainer: Trainer, pl_module: ModuleBase, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.scores: dict[int, Scores] = {}
        self.by_head: list[dict[str, dict[str, float]]] = []  # the last scores of each loader
        self._curves = Curves()
        self._random: list[dict[str, Any]] = []

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module._stretch_schedule()
        criterion = self._criterion
        self._steps = (
            total_steps(trainer, "A weight that moves") if criterion._anneals else trainer.estimated_stepping_batches
        )
        optimized = {p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]}
        if left_out := [name for name, p in criterion.named_parameters() if p.requires_grad and p not in optimized]:
            warnings.warn(
                f"The criterion's parameters {listing(left_out)} are in no optimizer, so they will not learn. "
                "Pass self.parameters() in configure_optimizers, or freeze them.",
                stacklevel=1,
            )
        self._restore_randomness()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        loop = trainer.fit_loop
        # On a resume, Lightning starts the loader before the epoch's number and the random state are back.
        if self._restore_randomness() and loop._data_fetcher and (loop.is_resuming or loop.epoch_loop.restarting):
            iter(loop._data_fetcher)

    def _restore_randomness(self) -> bool:
        if resumed := len(self._random) == self._trainer.world_size:
            set_random_state(self._random[self._trainer.global_rank], self._module.device)
        return resumed

    def on_train_batch_start(self, trainer: Trainer, pl_module: ModuleBase, batch: Any, batch_idx: int) -> None:
        self._random = []
        self._step = trainer.global_step
        self._criterion.progress = min(self._step / self._steps, 1.0) if self._steps > 0 else 0.0

    def _on_breakdown(self, breakdown: Breakdown) -> None:
        if not self._trainer.training:
            return
        self._curves.add(self._step, breakdown)
        if _reads_for_free(breakdown.total) or len(self._curves) >= _MOST_UNREAD:
            self._read()
        else:
            self._trainer.callback_metrics["train/loss"] = breakdown.total.detach()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: ModuleBase, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if logs_after(trainer, self._step):
            self._read()
            for logger in trainer.loggers:
                logger.log_metrics(self._curves.scalars(), step=self._step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._read()
        if callable(step := getattr(self._criterion.combine, "step", None)):
            step()

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._read()
        self.scores = {}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._log_scores(
            pl_module, trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        )

    def on_test_epoch_start(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self.scores = {}

    def on_test_epoch_end(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._log_scores(pl_module, trainer.num_test_batches)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: ModuleBase, checkpoint: dict[str, Any]) -> None:
        # After an exception the other ranks may be gone.
        with this_rank_only() if trainer.interrupted else nullcontext():
            self._read()
            shards = [getattr(p, "_local_tensor", p) for p in pl_module.parameters()]
            broken = bool(shards) and bool(torch.stack([p.isnan().any() for p in shards]).any())
            ranks = from_every_rank((broken, random_state(pl_module.device)))
        if any(broken for broken, _ in ranks):
            raise FloatingPointError(
                f"The weights hold NaN at step {trainer.global_step}, so they are not saved; the checkpoints so "
                "far are good. Add GradientLogger to find the module whose gradient fails."
            )
        write_record(checkpoint, random=[state for _, state in ranks])

    def on_load_checkpoint(self, trainer: Trainer, pl_module: ModuleBase, checkpoint: dict[str, Any]) -> None:
        self._random = read_record(checkpoint).get("random", [])

    def _read(self) -> None:
        if len(self._curves):
            self._curves.read()
            # Set directly: self.log takes longer than the criterion's whole bookkeeping.
            loss = self._trainer.progress_bar_metrics["train/loss"] = self._curves.loss()
            self._trainer.callback_metrics["train/loss"] = torch.tensor(loss)

    def _log_scores(self, pl_module: Any, batches_by_loader: list[Any]) -> None:
        for index, scores in sorted(self.scores.items()):
            # The first of several loaders also answers to the plain tags, which the default monitor needs.
            suffixes = [""] * (index == 0) + [f"/dataloader_idx_{index}"] * (len(batches_by_loader) > 1)
            for (tag, value), suffix in product(scores.results(pl_module.on_metrics_computed).items(), suffixes):
                # Already equal on all ranks, so the reduction changes nothing; without it Lightning warns.
                options = {"sync_dist": True, "reduce_fx": "max", "add_dataloader_idx": False}
                pl_module.log(tag + suffix, value, prog_bar=tag + suffix == "val/loss", **options)
        self.by_head, self.scores = [scores.by_head for scores in self.scores.values()], {}


def _reads_for_free(loss: torch.Tensor) -> bool:
    """Whether looking at the loss now stalls no device, so that a NaN can stop the very step that made it."""
    return loss.is_cpu
