"""Backward image by image."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from ..gradients._norms import SampleNorms
from ..gradients._probing import allow_second_backward
from ..gradients._samples import sample_losses
from ..supervision._criterion import Breakdown
from ..supervision._errors import SupervisionError, listing
from ..supervision._head import Head, Scored
from ..supervision._ranks import from_every_rank
from ._packages import CriterionCallback, ModuleBase, Trainer, tensorboards
from ._setups import is_sharded, loss_scale, require_automatic_optimization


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
        if max_norm is not None and not 0 < max_norm < math.inf:
            raise ValueError(f"max_norm must be a positive number or None, but is {max_norm!r}.")
        self.losses: Tensor | None = None
        self.grad_norms: Tensor | None = None
        self._wants_norms = norms or max_norm is not None
        self._max_norm = max_norm
        self._norms: SampleNorms | None = None
        self._by_head: dict[str, Tensor] = {}
        self._window: list[Tensor] = []
        self._calls = 0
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
            allow_second_backward()
            self._norms = SampleNorms(pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: ModuleBase, batch: Any, batch_idx: int) -> None:
        self._step, self._calls = trainer.global_step, 0
        self._criterion._hooks.score = self._score
        if self._norms is not None:
            self._norms.watch()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: ModuleBase, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._stand_down()
        every, done = trainer.log_every_n_steps, trainer.global_step
        if done > self._step:
            window, self._window = self._window, []
            if window and every and done % every == 0:
                self._log(torch.cat(from_every_rank(torch.cat(window).cpu())))

    def _score(self, head: Head) -> Scored:
        self._by_head[head.name], scored = sample_losses(head)
        return scored

    def _on_breakdown(self, breakdown: Breakdown) -> None:
        by_head, self._by_head = self._by_head, {}
        if not by_head:
            return
        self._calls += 1
        if self._calls > 1 and self._norms is not None:
            raise SupervisionError(
                "Per-sample norms need the whole loss in one call of the criterion a batch. Use several Terms."
            )
        if len({len(losses) for losses in by_head.values()}) > 1:
            sizes = ", ".join(f"{name!r} has {len(losses)}" for name, losses in by_head.items())
            raise SupervisionError(f"The heads differ in their number of samples: {sizes}. Put the batch axis first.")
        losses = torch.stack([each * breakdown.weights[name] for name, each in by_head.items()]).sum(0)
        self.losses = losses.detach()
        if self._norms is None:
            return
        self.grad_norms = norms = self._norms.of(losses, loss_scale(self._trainer, losses))
        self._window.append(norms)
        self._say_what_is_slow(self._norms.slow)
        if self._max_norm is not None:
            # An overflow must reach the GradScaler: a factor of 0 would hide it, and 1 would skip the clipping.
            factors = torch.where(norms.isfinite(), (self._max_norm / norms).clamp(max=1), torch.nan)
            breakdown.total = _clipped(breakdown, losses, factors)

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
        self._by_head = {}
        if self._norms is not None:
            self._norms.forget()

    def _detach(self) -> None:
        super()._detach()
        if hasattr(self, "_criterion"):
            self._stand_down()


def _clipped(breakdown: Breakdown, losses: Tensor, factors: Tensor) -> Tensor:
    """A total of the same value whose gradient weighs each sample by its factor."""
    reweighed = losses.clone()
    if reweighed.requires_grad:
        reweighed.register_hook(lambda gradient: gradient * factors)
    idle = [head.anchor() for head in breakdown._heads if not head.weight and head.has_gradient()]
    return sum(idle, reweighed.mean())
