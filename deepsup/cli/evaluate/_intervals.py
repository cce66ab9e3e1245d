"""The 95% intervals of the main head's scores, from the pass that gives those scores."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pytorch_lightning as pl
from torch.utils.data import DistributedSampler, SequentialSampler
from torchmetrics import MetricCollection

from ..._lightning_private import running_loaders
from ...recipes._case_metric import CaseMetric, terms_by_sample
from ...supervision._ranks import from_every_rank
from .._report import number, say
from .._scores import bootstrap
from ._cases import group_finder


class Intervals(pl.Callback):
    """Collects each sample's part in the recipes' scores, for the first loader of the first pass."""

    def __init__(self) -> None:
        self._head: str | None = None
        self._groups: dict[str, dict[str, np.ndarray]] = {}  # by score, each group's total and count

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        hook: Callable[[str, str, MetricCollection], None] = pl_module.on_metrics_computed

        def collect(stage: str, head: str, metrics: MetricCollection) -> None:
            pl_module.on_metrics_computed = hook
            if self._head is None:  # the main head comes first
                self._head = head
                self._collect(trainer, metrics)
            hook(stage, head, metrics)

        pl_module.on_metrics_computed = collect

    on_validation_start = on_test_start

    def _collect(self, trainer: Any, metrics: MetricCollection) -> None:
        loader, group_of = running_loaders(trainer)[0], group_finder(trainer.datamodule)
        indices = _scored_indices(loader, (trainer.num_test_batches if trainer.testing else trainer.num_val_batches)[0])
        for name, metric in metrics.items(copy_state=False):
            if not isinstance(metric, CaseMetric):
                continue
            score, terms = terms_by_sample(name, metric)
            fits = indices is not None and len(indices) == len(terms)
            ranks = from_every_rank(dict(zip(indices or (), terms, strict=True)) if fits else None)
            self._groups[score] = groups = defaultdict[str, np.ndarray](lambda: np.zeros(2))
            samples = {} if None in ranks else {index: term for rank in ranks for index, term in (rank or {}).items()}
            for index, (total, count) in sorted(samples.items()):
                if count:
                    groups[group_of(loader.dataset, index)] += (total, count)

    def report(self, table: dict[str, dict[str, float]]) -> None:
        """Prints the intervals, and adds their ends to the main head's row."""
        for score, groups in self._groups.items():
            totals, counts = np.array(list(groups.values())).reshape(-1, 2).T
            if not groups:
                say(f"{score} has no interval, which needs labels, and a loader that gives each sample once, in order.")
            elif (ends := bootstrap(totals, counts)) is None:
                cause = (
                    "its cases are all of one group: see data.group" if len(groups) == 1 else "all groups score alike"
                )
                say(f"{score} has no interval, as {cause}.")
            else:
                value, low, high = map(number, (totals.sum() / counts.sum(), *ends))
                say(
                    f"{score} of head {self._head}: {value}, 95% interval {low} to {high}, over {len(groups):,} groups."
                )
                table.get(str(self._head), {}).update({f"{score}_low": ends[0], f"{score}_high": ends[1]})


def _scored_indices(loader: Any, batches: int) -> list[int] | None:
    """This rank's, without the repeats that even out the ranks. ``None`` where they can't be told."""
    sampler: Any = getattr(loader, "sampler", None)
    if type(sampler) not in (SequentialSampler, DistributedSampler) or not loader.batch_size:
        return None
    real = range(getattr(sampler, "rank", 0), len(loader.dataset), getattr(sampler, "num_replicas", 1))
    return list(sampler)[: min(len(real), batches * loader.batch_size)]
