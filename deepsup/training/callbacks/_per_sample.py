"""Backward image by image, as a callback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from ..._lightning_private import syncs_batch_norm
from ..._read_only import read_only
from ...gradients.per_sample._norms import JOINS_RANKS
from ...gradients.per_sample._steps import Options, PerSampleSteps
from ...supervision._criterion import DeepSupervisionLoss, engine_of
from ...supervision._ranks import from_every_rank
from .._logging import log_scalars, tensorboards
from .._packages import ModuleBase, Trainer
from .._setups import is_sharded, logs_after, loss_scale
from ._criterion_callback import CriterionCallback


class PerSampleBackwardMixin(CriterionCallback):
    """Sends each sample's loss ``Lᵢ`` backward to the heads in turn, then crosses the network once.

    The step's gradient is ``mean(∇Lᵢ)``, or with ``max_norm`` C it is ``mean(min(1, C/‖∇Lᵢ‖)·∇Lᵢ)``.
    This is no claim of differential privacy. Outside automatic optimization, use :class:`SampleGradients`.

    Args:
        norms: Also compute each ``‖∇Lᵢ‖``, exactly, over all trained parameters.
        max_norm: Clip each sample's gradient to this norm.
        mean_over: ``"batch"``: ``Lᵢ`` keeps the batch's divisor, so that unclipped, the step is the batch's also with
            class weights, ignored pixels and masks. ``"sample"``: ``Lᵢ`` is the criterion on sample i alone.

    Attributes:
        losses: After a batch, this rank's ``Lᵢ``, shape ``(B,)``.
        grad_norms: Likewise ``‖∇Lᵢ‖`` before clipping, with ``norms`` or ``max_norm``.
    """

    def __init__(
        self, norms: bool = False, max_norm: float | None = None, mean_over: Literal["batch", "sample"] = "batch"
    ) -> None:
        vars(self).update(norms=norms, max_norm=max_norm, mean_over=mean_over)
        self.losses: Tensor | None = None
        self.grad_norms: Tensor | None = None
        self._options = Options("PerSampleBackward", norms, max_norm, mean_over)
        self._samples: PerSampleSteps | None = None
        self._window: list[Tensor] = []

    def setup(self, trainer: Trainer, pl_module: ModuleBase, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._check_set_up(trainer, pl_module)

    def _check_set_up(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        if not pl_module.automatic_optimization:
            raise ValueError(
                "PerSampleBackward follows Lightning's one backward a step. Under manual optimization, use "
                "deepsup.SampleGradients in training_step, with samples.backward(loss, self.manual_backward)."
            )
        if is_sharded(trainer):
            raise ValueError("PerSampleBackward does not work on sharded parameters. Use DDP (trainer=ddp).")
        if self._options.wants_norms and trainer.world_size > 1 and syncs_batch_norm(trainer):
            raise ValueError(JOINS_RANKS)

    def on_train_batch_start(self, trainer: Trainer, pl_module: ModuleBase, batch: Any, batch_idx: int) -> None:
        self._check_set_up(trainer, pl_module)  # again: the module's own setup comes after ours
        self._step = trainer.global_step
        self._watch()

    def on_before_backward(self, trainer: Trainer, pl_module: ModuleBase, loss: Tensor) -> None:
        if self._samples is not None:
            self._samples.expect(loss, loss_scale(trainer, loss))

    def on_after_backward(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        if self._samples is not None and self._samples.grad_norms is not None:
            self.losses, self.grad_norms = self._samples.losses, self._samples.grad_norms
            self._window.append(self.grad_norms)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: ModuleBase, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._unwatch()
        if trainer.global_step > self._step:
            window, self._window = self._window, []
            if window and logs_after(trainer, self._step):
                self._log(torch.cat(from_every_rank(torch.cat(window).cpu())))

    @contextmanager
    def _join(self, criterion: DeepSupervisionLoss) -> Iterator[None]:
        samples = self._samples = PerSampleSteps(self._module, criterion, self._options, any_backward=False)

        def publish(_: Any) -> None:  # a training_step may read them as soon as it has called the criterion
            self.losses = self.losses if samples.losses is None or samples.has_measured else samples.losses

        try:
            with samples.watching(), engine_of(criterion).listening(publish):
                yield
        finally:
            self._samples = None

    def _log(self, norms: Tensor) -> None:
        scalars = {"grad_sample/max": norms.max().item()}
        if self._options.max_norm is not None:
            scalars["grad_sample/clipped"] = (norms > self._options.max_norm).float().mean().item()
        log_scalars(self._trainer, scalars, self._step)
        for writer in tensorboards(self._trainer) if norms.isfinite().any() else ():
            writer.add_histogram("grad_sample/norms", norms[norms.isfinite()], self._step)


read_only(PerSampleBackwardMixin, ["norms", "max_norm", "mean_over"])
