"""One validation or test: the scores of each loader, and their tags."""

from collections.abc import Callable
from typing import Any

from .._lightning_private import logged_step
from ..supervision._ranks import from_every_rank
from ._logging import keeps_tags_as_files, log_scalars
from ._scores import Scores, Scoring


class Evaluation:
    """Collects while the loaders run.

    Attributes:
        by_head: After :meth:`results`, each loader's scores as a table of heads.
        sample_means: And each loss tag as a plain mean over samples.
    """

    def __init__(self, stage: str, scoring: Callable[[str], Scoring]) -> None:
        self.stage = stage
        self.by_head: list[dict[str, dict[str, float]]] = []
        self.sample_means: dict[str, float] = {}
        self._scoring = scoring
        self._scores: dict[int, Scores] = {}

    def scores_of(self, loader: int) -> Scores:
        if loader not in self._scores:
            self._scores[loader] = Scores(self._scoring(self.stage))
        return self._scores[loader]

    def results(self, loaders: int) -> dict[str, float]:
        """Each tag's value. Every rank calls this, also one that got no batch."""
        results: dict[str, float] = {}
        for index in sorted({index for seen in from_every_rank(list(self._scores)) for index in seen}):
            scores = self.scores_of(index)
            values = scores.results()
            # The first of several loaders also answers to the plain tags, which the default monitor needs.
            for suffix in [""] * (index == 0) + [f"/dataloader_idx_{index}"] * (loaders > 1):
                results |= {tag + suffix: value for tag, value in values.items()}
                self.sample_means |= {tag + suffix: value for tag, value in scores.sample_means.items()}
            self.by_head.append(scores.by_head)
        self._scores = {}
        return results


def log_results(module: Any, results: dict[str, float]) -> None:
    trainer = module.trainer
    by_hand = any(map(keeps_tags_as_files, trainer.loggers))
    # Already equal on all ranks, so the reduction changes nothing; without it Lightning warns.
    options = {"sync_dist": True, "reduce_fx": "max", "add_dataloader_idx": False, "logger": False if by_hand else None}
    for tag, value in results.items():
        module.log(tag, value, prog_bar=tag == "val/loss", **options)
    if by_hand and results and not trainer.sanity_checking:
        log_scalars(trainer, results | {"epoch": trainer.current_epoch}, logged_step(trainer))
