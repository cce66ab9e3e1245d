"""Images of the heads in TensorBoard."""

from collections.abc import Mapping
from typing import Any

import torch

from ..._read_only import read_only
from ...supervision._engine import Step
from ...supervision._nested import as_arguments, tensors_in
from .._logging import tensorboards
from .._packages import ModuleBase, Trainer
from ._contact_sheet import contact_sheet, is_drawable
from ._criterion_callback import CriterionCallback


class SideOutputImagesMixin(CriterionCallback):
    """Shows the input, and each 2D or 3D head with the very target that it was scored on.

    The images are of the first validation samples, or of training samples where there is no validation.
    Their tags are ``side_outputs/0``, ``side_outputs/1`` and so on.

    Args:
        every_n_epochs: How often to draw.
        samples: How many samples to draw.
    """

    def __init__(self, every_n_epochs: int = 1, samples: int = 4) -> None:
        if every_n_epochs < 1 or samples < 1:
            raise ValueError(f"every_n_epochs and samples must be 1 or more, but are {every_n_epochs} and {samples}.")
        self._every_n_epochs, self._samples = every_n_epochs, samples
        vars(self).update(every_n_epochs=every_n_epochs, samples=samples)
        self._drawn = 0
        self._batch: Any = None

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: ModuleBase, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if dataloader_idx == 0 and not trainer.sanity_checking:
            self._offer(trainer, batch, batch_idx)

    def on_train_batch_start(self, trainer: Trainer, pl_module: ModuleBase, batch: Any, batch_idx: int) -> None:
        if not trainer.enable_validation:
            self._offer(trainer, batch, batch_idx)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._unwatch()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._unwatch()

    def _offer(self, trainer: Trainer, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            self._drawn = 0
        due = (trainer.current_epoch + 1) % self._every_n_epochs == 0 or trainer.state.fn != "fit"
        if due and self._drawn < self._samples and tensorboards(trainer):
            self._watch().callback(setattr, self, "_batch", None)
            self._batch = batch

    @torch.no_grad()
    def _on_step(self, step: Step) -> None:
        if self._trainer.training and not step.learns:
            return
        batch, self._batch = self._batch, None
        if batch is None or not (heads := [e for e in step.plan.entries if e.is_scored and is_drawable(e)]):
            return
        split: Any = getattr(self._module, "split_batch", None)
        image = as_arguments(split(batch)[0])[0] if split else None
        if isinstance(image, Mapping):
            image = max(tensors_in(image), key=torch.Tensor.dim, default=None)
        for sample in range(min(heads[0].node.shape[0], self._samples - self._drawn)):
            sheet = contact_sheet(image, heads, sample)
            for writer in tensorboards(self._trainer):
                writer.add_image(f"side_outputs/{self._drawn}", sheet, self._trainer.global_step, dataformats="HWC")
            self._drawn += 1


read_only(SideOutputImagesMixin, ["every_n_epochs", "samples"])
