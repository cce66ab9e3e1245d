"""One validation or test: the scores of each loader, and their tags."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..._lightning_private import logged_step
from ..._torch_private import calls_forward_alone
from ...supervision._criterion import DeepSupervisionLoss
from ...supervision._engine import Breakdown, Step
from ...supervision._errors import SupervisionError
from ...supervision._ranks import from_every_rank
from .._logging import keeps_tags_as_files, log_scalars
from ._loader_scores import LoaderScores, MetricSettings


class Evaluation:
    """Collects while the loaders run.

    Attributes:
        by_head: After :meth:`results`, each loader's scores as a table of heads.
    """

    def __init__(self, stage: str, settings: Callable[[str], MetricSettings]) -> None:
        self.stage = stage
        self.by_head: list[dict[str, dict[str, float]]] = []
        self._settings = settings
        self._scores: dict[int, LoaderScores] = {}

    def of_loader(self, loader: int) -> LoaderScores:
        if loader not in self._scores:
            self._scores[loader] = LoaderScores(self._settings(self.stage))
        return self._scores[loader]

    def results(self, loaders: int) -> dict[str, float]:
        """Each tag's value. Every rank calls this, also one that got no batch."""
        results: dict[str, float] = {}
        for index in sorted({index for seen in from_every_rank(list(self._scores)) for index in seen}):
            scores = self.of_loader(index)
            values = scores.results()
            # The first of several loaders also answers to the plain tags, which the default monitor needs.
            for suffix in [""] * (index == 0) + [f"/dataloader_idx_{index}"] * (loaders > 1):
                results |= {tag + suffix: value for tag, value in values.items()}
            self.by_head.append(scores.by_head)
        self._scores = {}
        return results


def as_in_training(criterion: DeepSupervisionLoss, outputs: Any, targets: Any, steps: list[Step]) -> Breakdown:
    """The breakdown through the criterion's hooks and a subclass's ``forward``, which may change the total."""
    if type(criterion).forward is DeepSupervisionLoss.forward and calls_forward_alone(criterion):
        return criterion.breakdown(outputs, targets)
    total = criterion(outputs, targets)
    breakdown = steps[0].breakdown if len(steps) == 1 else criterion.breakdown(outputs, targets)
    return replace(breakdown, total=total) if isinstance(total, Tensor) and total.ndim == 0 else breakdown


def refuse_monitoring_the_loss(trainer: Any) -> None:
    """Raise if ``val/loss`` is monitored, and there is none. Lightning would fail later, or save nothing."""
    if any(
        getattr(each, "monitor", None) == "val/loss" for each in (*trainer.callbacks, *trainer.lr_scheduler_configs)
    ):
        raise SupervisionError(
            "val/loss is monitored, but there is none: in eval mode the network returns no precomputed loss, and no "
            "teacher beside a student. Give the module metrics, and set monitor to one of them."
        )


def log_results(module: Any, results: dict[str, float]) -> None:
    trainer = module.trainer
    by_hand = any(map(keeps_tags_as_files, trainer.loggers))
    # Already equal on all ranks, so the reduction changes nothing; without it Lightning warns.
    options = {"sync_dist": True, "reduce_fx": "max", "add_dataloader_idx": False, "logger": False if by_hand else None}
    for tag, value in results.items():
        module.log(tag, value, prog_bar=tag == "val/loss", **options)
    if by_hand and results and not trainer.sanity_checking:
        log_scalars(trainer, results | {"epoch": trainer.current_epoch}, logged_step(trainer))
