"""On several ranks, dropout and augmentation differ by rank, and all else is drawn alike."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl

from ..._lightning_private import around
from ..._random_state import seed_generators
from ...training._resumable_sampler import resumable_sampler_of, with_resumable_sampler


class SeedEachRank(pl.Callback):
    """The weights and the data's ``setup`` come before training, and samplers get a seed that the ranks share."""

    def __init__(self, seed: int | None) -> None:
        self._seed, self._patches = seed, ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        def loader(process: Callable[[Any], Any], given: Any) -> Any:
            if (sampler := resumable_sampler_of(twin := with_resumable_sampler(process(given)))) is not None:
                sampler.draw_from(lambda: hash((self._seed or 0, trainer.current_epoch)))
            return twin

        if trainer.world_size > 1:
            self._patches.enter_context(around(trainer.strategy, "process_dataloader", loader))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Ranks that hold parts of one model, and so get the same batch, have the same number here.
        if self._seed is not None and (rank := (trainer.distributed_sampler_kwargs or {}).get("rank")):
            seed_generators(hash((self._seed, trainer.global_step, rank)))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.close()
