"""Backward image by image."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..gradients._graph import is_multiple_of, nodes_below, refuse_hidden
from ..gradients._norms import JOINS_RANKS, SampleNorms
from ..gradients._probing import allow_second_backward
from ..gradients._samples import sample_losses
from ..supervision._criterion import Breakdown
from ..supervision._errors import SupervisionError, listing
from ..supervision._head import Head, Scored
from ..supervision._ranks import from_every_rank
from ._packages import CriterionCallback, ModuleBase, Trainer, tensorboards
from ._setups import is_sharded, logs_after, loss_scale, require_automatic_optimization


class PerSampleBackwardMixin(CriterionCallback):
    """Sends each sample's loss ``Lᵢ`` backward to the heads in turn, then crosses the network once.

    The step's gradient is ``mean(∇Lᵢ)``, or with ``max_norm`` C it is ``mean(min(1, C/‖∇Lᵢ‖)·∇Lᵢ)``.
    This is no claim of differential privacy.

    Args:
        norms: Also compute each ``‖∇Lᵢ‖``, exactly, over all trained parameters.
        max_norm: Clip each sample's gradient to this norm.

    Attributes:
        losses: After a batch, this rank's ``Lᵢ``, shape ``(B,)``.
        grad_norms: Likewise ``‖∇Lᵢ‖`` before clipping, with ``norms`` or ``max_norm``.
    """

    def __init__(self, norms: bool = False, max_norm: float | None = None) -> None:
        if not isinstance(norms, bool):
            raise ValueError(f"norms must be True or False, but is {norms!r}. To clip, pass max_norm=.")
        if max_norm is not None and not 0 < max_norm < math.inf:
            raise ValueError(f"max_norm must be a positive number or None, but is {max_norm!r}.")
        self.losses: Tensor | None = None
        self.grad_norms: Tensor | None = None
        self._wants_norms = norms or max_norm is not None
        self._max_norm = max_norm
        self._norms: SampleNorms | None = None
        self._by_head: dict[str, Tensor] = {}
        self._window: list[Tensor] = []
        self._step_losses: tuple[Tensor, Tensor] | None = None
        self._finish: Callable[[], Tensor] | None = None
        self._guard = ExitStack()
        self._said = False

    def setup(self, trainer: Trainer, pl_module: ModuleBase, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        require_automatic_optimization(pl_module, "PerSampleBackward")
        if is_sharded(trainer):
            raise ValueError("PerSampleBackward does not work on sharded parameters. Use DDP (trainer=ddp).")
        if self._criterion.combine is not None:
            raise SupervisionError("combine= has no meaning for one sample. Drop it, or drop PerSampleBackward.")
        losses = [*(term.loss for term in self._criterion._terms), *self._criterion.modules()]
        # `batch` is MONAI's name for it.
        if any(getattr(loss, "batch_dice", False) or getattr(loss, "batch", None) is True for loss in losses):
            raise SupervisionError(
                "Batch Dice has no meaning for one sample. Set batch_dice=False, or drop PerSampleBackward."
            )
        if self._wants_norms:
            if trainer.world_size > 1 and trainer.strategy._layer_sync is not None:  # type: ignore[attr-defined]
                raise ValueError(JOINS_RANKS)
            allow_second_backward()
            self._norms = SampleNorms(pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: ModuleBase, batch: Any, batch_idx: int) -> None:
        self._step = trainer.global_step
        self._criterion._hooks.score = self._score
        if self._norms is not None:
            self._norms.watch()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: ModuleBase, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._stand_down()
        if trainer.global_step > self._step:
            window, self._window = self._window, []
            if window and logs_after(trainer, self._step):
                self._log(torch.cat(from_every_rank(torch.cat(window).cpu())))

    def _score(self, heads: list[Head]) -> dict[str, Scored]:
        results, self._share = sample_losses(heads)
        self._by_head = {name: losses for name, (losses, _) in results.items()}
        return {name: scored for name, (_, scored) in results.items()}

    def _on_breakdown(self, breakdown: Breakdown) -> None:
        by_head, self._by_head = self._by_head, {}
        if not by_head:
            return
        losses = torch.stack([each * breakdown.weights[name] for name, each in by_head.items()]).sum(0)
        self.losses = losses.detach()
        if self._norms is None or not losses.requires_grad:
            return
        if self._step_losses is not None:
            raise SupervisionError(
                "Per-sample norms need the whole loss in one call of the criterion a batch. Use several Terms."
            )
        # The same total, through a vector on which each sample's share of the gradient can be read and changed.
        idle = [head.anchor() for head in breakdown._heads if not head.weight and head.has_gradient()]
        breakdown.total = sum(idle, losses.mean() * self._share)
        self._step_losses = (losses, breakdown.total)

    def on_before_backward(self, trainer: Trainer, pl_module: ModuleBase, loss: Tensor) -> None:
        if self._norms is None or self._step_losses is None:
            return
        (losses, total), self._step_losses = self._step_losses, None
        scale, nodes = loss_scale(trainer, losses), nodes_below(loss.grad_fn)
        if self._max_norm is not None and losses.grad_fn not in nodes:
            raise SupervisionError(
                "max_norm clips the criterion's total, but the step's loss is not made from it. "
                "Return criterion(...) or breakdown.total from training_step, and give the criterion the weights."
            )
        self._guard = refuse_hidden(pl_module, nodes, "PerSampleBackward(norms=True)")
        if self._max_norm is None and is_multiple_of(loss, total):
            self._finish = self._norms.on_the_way(losses, scale)
        else:
            norms = self._norms.of(losses, scale)
            self._finish = lambda: norms
            if self._max_norm is not None:
                # An overflow must reach the GradScaler: a factor of 0 would hide it, and 1 would skip the clipping.
                factors = torch.where(norms.isfinite(), (self._max_norm / norms).clamp(max=1), torch.nan)
                losses.register_hook(lambda gradient: gradient * factors)
        self._say_what_is_slow(self._norms.slow)

    def on_after_backward(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        if self._finish is not None:
            self.grad_norms, self._finish = self._finish(), None
            self._window.append(self.grad_norms)

    def _say_what_is_slow(self, names: list[str]) -> None:
        names = [name for name in names if not name.startswith("criterion.")]
        if names and not self._said and self._trainer.is_global_zero:
            self._said = True
            warnings.warn(
                f"PerSampleBackward takes a backward pass per sample, exact but slow, for {listing(names)}. The fast "
                "way needs stock layers, each called once, with no train-mode BatchNorm (try GroupNorm) or other "
                "mixing of samples after them, and no torch.compile.",
                stacklevel=1,
            )

    def _log(self, norms: Tensor) -> None:
        scalars = {"grad_sample/max": norms.max().item()}
        if self._max_norm is not None:
            scalars["grad_sample/clipped"] = (norms > self._max_norm).float().mean().item()
        for logger in self._trainer.loggers:
            logger.log_metrics(scalars, step=self._step)
        for writer in tensorboards(self._trainer) if norms.isfinite().any() else ():
            writer.add_histogram("grad_sample/norms", norms[norms.isfinite()], self._step)

    def _stand_down(self) -> None:
        self._criterion._hooks.score = None
        self._by_head, self._step_losses, self._finish = {}, None, None
        self._guard.close()
        if self._norms is not None:
            self._norms.forget()

    def _detach(self) -> None:
        super()._detach()
        if hasattr(self, "_criterion"):
            self._stand_down()
