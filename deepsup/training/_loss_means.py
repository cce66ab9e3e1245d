"""Losses over a whole validation or test split, the same for any batch size and number of ranks."""

from collections import defaultdict
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ..supervision._engine import Step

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


class LossMeans:
    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._unread: list[tuple[int, list[tuple[str, float | None]], Tensor]] = []
        self._sums: dict[tuple[str, bool], Sums] = defaultdict(Sums)  # by tag, and whether weighted

    def add(self, step: Step, samples: int) -> None:
        breakdown, prefix = step.breakdown, f"head_loss/{self._stage}/"
        tags: list[tuple[str, float | None]] = [(f"{self._stage}/loss", None)]
        values = [breakdown.total]
        for name, value in {**breakdown.losses, **breakdown.parts}.items():
            score = step.scores.get(name)
            if score is None or score.pixel_term is None or score.pixels is None:
                tags.append((prefix + name, None))
                values.append(value)
            else:
                tags.append((prefix + name, float(breakdown.weights[name])))
                values += [value, score.pixel_term, score.pixels]
        self._unread.append(
            (samples, tags, torch.stack([value.detach().to(breakdown.total.device, torch.float32) for value in values]))
        )
        if len(self._unread) >= _MOST_UNREAD:
            self.read()

    def read(self) -> dict[tuple[str, bool], Sums]:
        """This rank's sums. Until now they waited on the device."""
        unread, self._unread = self._unread, []
        numbers = iter(torch.cat([values for *_, values in unread]).tolist() if unread else ())
        for samples, tags, _ in unread:
            for tag, weight in tags:
                value = next(numbers)
                term, pixels = (0.0, 0.0) if weight is None else (next(numbers), next(numbers))
                self._sums[tag, False].add(Sums(samples, value * samples, term * samples, pixels, term * pixels))
                if weight is not None:
                    self._sums[tag, True].add(Sums(samples, 0, weight * term * samples, pixels, weight * term * pixels))
        return dict(self._sums)

    def results(self, ranks: list[dict[tuple[str, bool], Sums]]) -> tuple[dict[str, float], dict[str, float]]:
        """Each tag's value, from what :meth:`read` gave on all ranks; and its plain mean over samples."""
        totals: dict[tuple[str, bool], Sums] = defaultdict(Sums)
        for key, sums in (item for rank in ranks for item in rank.items()):
            totals[key].add(sums)
        plain = {
            tag: sums.by_samples / sums.samples
            for (tag, weighted), sums in totals.items()
            if not weighted and sums.samples
        }
        results, total = dict(plain), f"{self._stage}/loss"
        for (tag, weighted), sums in totals.items() if plain else ():
            if weighted:
                results[total] += sums.correction() * sums.samples / totals[total, False].samples
            elif tag in results:
                results[tag] += sums.correction()
        return results, plain
