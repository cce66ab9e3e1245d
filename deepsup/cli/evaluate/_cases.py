"""``deepsup-evaluate worst=N`` and ``cases=FILE``: each case of a split, scored by itself."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch.utils.data import DataLoader, IterableDataset

from ..._lightning_private import as_the_loop_would, running_loaders
from ..._spreadsheet import write_csv
from ...recipes._data._base import CaseData, present_cases
from ...supervision._ranks import from_every_rank
from ...training.callbacks._bookkeeping import BookkeepingMixin
from ...training.ranking._sample_names import sample_name
from .._report import is_of_a_class, number, say, show_table
from .._scores import direction_of


def group_finder(data: Any) -> Callable[[Any, int], str]:
    """Gives the group of a data set's sample: its case's in a recipe's files, and else one of its own."""
    cases = present_cases(data) if isinstance(data, CaseData) else ()
    groups = {str(case.images[0]): str(case.group) for case in cases}
    return lambda dataset, index: groups.get(sample_name(dataset, index), f"sample {index}")


class CaseScores(pl.Callback):
    """After the first pass over a split, goes through its first loader's data set again, one case at a time."""

    def __init__(self) -> None:
        self._rows: dict[int, dict[str, float]] = {}

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        if self._rows:
            return
        loader = running_loaders(trainer)[0]
        if (
            not isinstance(loader, DataLoader)
            or loader.batch_sampler is None
            or isinstance(loader.dataset, IterableDataset)
        ):
            raise ValueError("worst= and cases= need a DataLoader with batches of a map-style data set.")
        self._dataset = dataset = loader.dataset
        self._group_of = group_finder(trainer.datamodule)
        drawn = {int(index) for batch in loader.batch_sampler for index in batch}  # a sampler may make the split
        indices = sorted(set().union(*from_every_rank(drawn)))
        bookkeeping = next(each for each in trainer.callbacks if isinstance(each, BookkeepingMixin))
        own = {
            index: bookkeeping.score_alone(as_the_loop_would(pl_module, loader.collate_fn([dataset[index]]), 0))
            for index in indices[trainer.global_rank :: trainer.world_size]
        }
        self._rows = dict(sorted(item for rank in from_every_rank(own) for item in rank.items()))

    on_validation_end = on_test_end

    def report(self, count: int, output: Path | None) -> None:
        """Print the worst cases by the main head's loss and by the first score, and write all to ``output``."""
        columns = list(dict.fromkeys(column for row in self._rows.values() for column in row))
        shown = [column for column in columns if not is_of_a_class(column) and not column.startswith("loss/")]
        worst: dict[tuple[int, ...], list[str]] = {}
        for column in [each for each in shown if count and direction_of(each)][:2]:
            worst.setdefault(tuple(self._by(column)[:count]), []).append(column)
        for indices, scores in worst.items():
            say(f"\nThe worst cases by {' and by '.join(scores)}:")
            rows = ([self._name(i), *(number(self._rows[i].get(c)) for c in shown)] for i in indices)
            show_table(["case", *shown], rows)
        if output is not None:
            order = self._by("loss") if "loss" in columns else self._rows
            write_csv(
                output,
                ["index", "name", "group", *columns],
                ([i, self._name(i), self._group_of(self._dataset, i), *map(self._rows[i].get, columns)] for i in order),
            )
            say(f"Wrote {output}")

    def _name(self, index: int) -> str:
        return sample_name(self._dataset, index)

    def _by(self, column: str) -> list[int]:
        """Worst first, and among equals by the loss. A loss of NaN is the worst, and a score of NaN is none."""
        sign = 1 if direction_of(column) == "max" else -1

        def rank(index: int) -> tuple[float, float]:
            value, loss = (self._rows[index].get(key, math.nan) for key in (column, "loss"))
            loss = math.inf if math.isnan(loss) else loss
            return -loss if column == "loss" else math.inf if math.isnan(value) else sign * value, -loss

        return sorted(self._rows, key=rank)
