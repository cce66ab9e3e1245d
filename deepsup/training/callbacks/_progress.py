"""How far the run is, for weights that move and for a schedule that spans it."""

import math

from ...supervision._criterion import DeepSupervisionLoss, specs_of
from ...supervision._engine import sides_of
from ...supervision.planning._plan import weights_move
from .._optimizers import Schedule, total_steps
from .._packages import Trainer


class Progress:
    """Reckons from the run's end, since the steps so far may have been taken with other batches or ranks."""

    def __init__(self, trainer: Trainer, schedule: Schedule | None) -> None:
        self._trainer, self._schedule = trainer, schedule
        self._epoch = -1

    def start_batch(self, batch_idx: int) -> None:
        self._batch_idx, trainer = batch_idx, self._trainer
        if trainer.current_epoch != self._epoch:  # only now does a resumed Trainer show where it is
            self._epoch = trainer.current_epoch
            position, self._steps = _place(trainer, batch_idx)
            self._offset = position - trainer.global_step
            if self._schedule is not None:
                self._schedule.lay_over(trainer, position, self._steps)

    def tell(self, criterion: DeepSupervisionLoss) -> None:
        trainer = self._trainer
        if not 0 <= self._steps < math.inf and weights_move(specs_of(criterion), sides_of(criterion)):
            total_steps(trainer, "A weight that moves")
        if trainer.lightning_module.automatic_optimization:
            done = (trainer.global_step + self._offset) / self._steps if self._steps > 0 else 0.0
        else:  # a batch may take any number of optimizer steps, so the run ends by whichever limit comes first
            epochs = trainer.current_epoch + self._batch_idx / trainer.num_training_batches
            done = max(trainer.global_step / (trainer.max_steps or -1), epochs / (trainer.max_epochs or -1), 0.0)
        criterion.progress = min(done, 1.0)


def _place(trainer: Trainer, batch_idx: int) -> tuple[int, float]:
    """The steps behind and the steps in all, had every epoch been like this one."""
    epochs, batches = trainer.max_epochs or -1, trainer.num_training_batches
    if epochs < 0 or batches == math.inf or not trainer.lightning_module.automatic_optimization:
        return trainer.global_step, trainer.estimated_stepping_batches
    per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
    position = trainer.current_epoch * per_epoch + min(batch_idx // trainer.accumulate_grad_batches, per_epoch - 1)
    if 0 <= trainer.max_steps - trainer.global_step <= epochs * per_epoch - position:
        return trainer.global_step, trainer.max_steps
    return position, epochs * per_epoch
