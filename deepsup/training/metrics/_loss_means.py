"""Losses over a whole validation or test split, the same for any batch size and number of ranks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from ...supervision._engine import Step

_MOST_UNREAD = 200


@dataclass
class Sums:
    """Of one value over the batches.

    A pixel term is a summand of the value that is a mean over counted pixels. Averaged by samples like the rest, it
    would depend on which samples share a batch.
    """

    samples: float = 0.0
    by_samples: float = 0.0
    term_by_samples: float = 0.0
    pixels: float = 0.0
    term_by_pixels: float = 0.0

    def add(self, other: "Sums") -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))

    def correction(self) -> float:
        """What the mean over samples lacks to have its pixel term as a mean over pixels."""
        return self.term_by_pixels / self.pixels - self.term_by_samples / self.samples if self.pixels else 0.0


class Tally(NamedTuple):
    """One rank's sums by tag: as they are, and each times its head's weight.

    Attributes:
        adds_up: Every total was the weighted sum of its heads, which a criterion's subclass may change.
    """

    plain: dict[str, Sums]
    weighted: dict[str, Sums]
    adds_up: bool


class _Batch(NamedTuple):
    samples: int
    rows: list[tuple[str, float, bool]]  # tag, weight in the total, and whether it has a pixel term
    values: Tensor  # the total; then each row's value, followed by its pixel term and pixels


class LossMeans:
    def __init__(self, stage: str) -> None:
        self._total, self._prefix = f"{stage}/loss", f"head_loss/{stage}/"
        self._unread: list[_Batch] = []
        self._plain: dict[str, Sums] = defaultdict(Sums)
        self._weighted: dict[str, Sums] = defaultdict(Sums)
        self._adds_up = True

    def add(self, step: Step, samples: int) -> None:
        breakdown = step.breakdown
        rows, values = [], [breakdown.total]
        for name, value in {**breakdown.losses, **breakdown.parts}.items():
            score, pixels = step.scores.get(name), []
            if score is not None and score.loss is value and score.pixel_term is not None and score.pixels is not None:
                pixels = [score.pixel_term, score.pixels]
            rows.append((self._prefix + name, float(breakdown.weights.get(name, 0)), bool(pixels)))
            values += [value, *pixels]
        stacked = torch.stack([value.detach().to(breakdown.total.device, torch.float32) for value in values])
        self._unread.append(_Batch(samples, rows, stacked))
        if len(self._unread) >= _MOST_UNREAD:
            self.read()

    def read(self) -> Tally:
        """Until now the values waited on the device."""
        unread, self._unread = self._unread, []
        numbers = iter(torch.cat([batch.values for batch in unread]).tolist() if unread else ())
        for samples, rows, _ in unread:
            total, summands = next(numbers), []
            self._plain[self._total].add(Sums(samples, total * samples))
            for tag, weight, has_pixels in rows:
                value = next(numbers)
                term, pixels = (next(numbers), next(numbers)) if has_pixels else (0.0, 0.0)
                self._plain[tag].add(Sums(samples, value * samples, term * samples, pixels, term * pixels))
                self._weighted[tag].add(Sums(samples, 0, weight * term * samples, pixels, weight * term * pixels))
                summands.append(weight * value if weight else 0.0)
            self._adds_up &= abs(total - sum(summands)) <= 1e-5 * sum(map(abs, summands))
        return Tally(dict(self._plain), dict(self._weighted), self._adds_up)

    def results(self, ranks: Sequence[Tally]) -> tuple[dict[str, float], dict[str, float]]:
        """Each tag's value, from what :meth:`read` gave on all ranks; and its plain mean over samples."""
        plain, weighted = _merged(rank.plain for rank in ranks), _merged(rank.weighted for rank in ranks)
        means = {tag: sums.by_samples / sums.samples for tag, sums in plain.items()}
        results = {tag: mean + plain[tag].correction() for tag, mean in means.items()}
        for sums in weighted.values() if all(rank.adds_up for rank in ranks) else ():
            results[self._total] += sums.correction() * sums.samples / plain[self._total].samples
        return results, means


def _merged(ranks: Iterable[dict[str, Sums]]) -> dict[str, Sums]:
    totals: dict[str, Sums] = defaultdict(Sums)
    for tag, sums in (item for rank in ranks for item in rank.items() if item[1].samples):
        totals[tag].add(sums)
    return totals
