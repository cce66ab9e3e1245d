"""Each rank's random state in a checkpoint, so that a resumed run equals an unbroken one."""

from typing import Any

import torch

from ..._lightning_private import restart_train_loader
from ..._random_state import random_state, set_random_state
from ...supervision._ranks import from_every_rank
from .._packages import Trainer


class Randomness:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._stored: list[dict[str, Any]] = []

    def of_all_ranks(self) -> list[dict[str, Any]]:
        device = self._trainer.lightning_module.device
        cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        return from_every_rank(random_state(gpus=False) | {"cuda": cuda})

    def load(self, states: list[dict[str, Any]]) -> None:
        """Keep them until the first batch. They are of no use on another number of ranks."""
        self._stored = states if len(states) == self._trainer.world_size else []

    def restore(self) -> None:
        if not self._stored:
            return
        state, device = self._stored[self._trainer.global_rank], self._trainer.lightning_module.device
        set_random_state(state)
        if device.type == "cuda" and state["cuda"] is not None:
            torch.cuda.set_rng_state(state["cuda"].cpu(), device)

    def restore_with_loader(self) -> None:
        if self._stored:
            self.restore()
            restart_train_loader(self._trainer)

    def forget(self) -> None:
        self._stored = []
