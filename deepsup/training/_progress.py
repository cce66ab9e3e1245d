"""How far the run is, for weights that move."""

import math

from ..supervision._criterion import DeepSupervisionLoss, specs_of
from ..supervision._plan import weights_move
from ._optimizers import total_steps
from ._packages import Trainer


class Progress:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._steps = trainer.estimated_stepping_batches

    def tell(self, criterion: DeepSupervisionLoss, batch_idx: int) -> None:
        trainer = self._trainer
        if not 0 <= self._steps < math.inf and weights_move(specs_of(criterion), criterion.side_weight):
            total_steps(trainer, "A weight that moves")
        if trainer.lightning_module.automatic_optimization:
            done = trainer.global_step / self._steps if self._steps > 0 else 0.0
        else:  # a batch may take any number of optimizer steps, so the run ends by whichever limit comes first
            by_epochs = (trainer.current_epoch + batch_idx / trainer.num_training_batches) / (trainer.max_epochs or -1)
            done = max(trainer.global_step / (trainer.max_steps or -1), by_epochs, 0.0)
        criterion.progress = min(done, 1.0)
