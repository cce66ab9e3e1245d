"""Losses over a whole validation or test split, the same for any batch size and number of ranks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...supervision._engine import Step
from ...supervision._nested import bare
from ...supervision._sample_scores import loss_of
from ...supervision._traits import Traits

_MOST_UNREAD = 200  # batches whose losses may wait on a GPU

Key = tuple[str, float]  # a tag, and its weight in the total


class Tally(NamedTuple):
    """One rank's batches.

    Attributes:
        sums: Those of ``SampleScores``, and then the number of samples.
        adds_up: Every total was the weighted sum of its heads, which a criterion's subclass may change.
    """

    sums: dict[Key, Tensor]
    adds_up: bool


class LossMeans:
    """A loss whose samples' scores are not known counts as a mean over samples, and so does a logged part."""

    def __init__(self, stage: str) -> None:
        self._total, self._prefix = f"{stage}/loss", f"head_loss/{stage}/"
        self._unread: list[tuple[list[Key], int, Tensor]] = []
        self._tally = Tally({}, adds_up=True)

    def add(self, step: Step, samples: int) -> None:
        breakdown, device = step.breakdown, step.breakdown.total.device
        named = {**breakdown.losses, **breakdown.parts}
        keys = [(self._total, 0.0), *((self._prefix + name, float(breakdown.weights.get(name, 0))) for name in named)]
        values = torch.stack(
            [bare(each).detach().to(device, torch.float32) for each in (breakdown.total, *named.values())]
        )
        zeros = torch.zeros_like(values)
        rows = torch.stack([values * samples, zeros + samples, zeros, zeros, values], 1)
        for entry in step.plan.entries:
            score = step.scores.get(entry.name)
            if score is not None and score.by_sample is not None and score.loss is named.get(entry.name):
                row, traits = rows[1 + list(named).index(entry.name)], Traits(entry.term.loss)
                if entry.spec.per_sample or not (traits.sums or traits.spans_batch):
                    row[:4] = score.by_sample().sums()
                elif traits.spans_batch:  # only its pixel term can be taken apart
                    row[2:4] = score.by_sample().sums()[2:]
                    row[0] -= samples * row[2] / (row[3] + (row[3] == 0))
        self._unread.append((keys, samples, rows))
        if len(self._unread) >= _MOST_UNREAD:
            self.read()

    def read(self) -> Tally:
        """Fetch the values that have waited on the device, and return all so far."""
        unread, self._unread = self._unread, []
        sums, adds_up = self._tally
        on_host = torch.cat([rows for *_, rows in unread]).cpu().double() if unread else torch.empty(0, device="cpu")
        for keys, samples, _ in unread:
            rows, on_host = on_host[: len(keys)], on_host[len(keys) :]
            total, *values = rows[:, 4].tolist()
            summands = [weight * value for (_, weight), value in zip(keys[1:], values, strict=True) if weight]
            adds_up &= abs(total - sum(summands)) <= 1e-5 * sum(map(abs, summands))
            rows[:, 4] = samples
            sums = _merged([*sums.items(), *zip(keys, rows, strict=True)]) if samples else sums
        self._tally = Tally(sums, adds_up)
        return self._tally

    def results(self, ranks: Sequence[Tally]) -> dict[str, float]:
        """Each tag's value, from what :meth:`read` gave on all ranks."""
        sums = _merged(item for rank in ranks for item in rank.sums.items())
        by_tag = _merged(((tag, 0.0), row) for (tag, _), row in sums.items())
        results = {tag: loss_of(row).item() for (tag, _), row in by_tag.items()}
        if results and all(rank.adds_up for rank in ranks):
            weighted = (weight * loss_of(row) * row[4] for (_, weight), row in sums.items() if weight)
            results[self._total] = float(sum(weighted) / sums[self._total, 0.0][4])
        return results


def _merged(rows: Iterable[tuple[Key, Tensor]]) -> dict[Key, Tensor]:
    sums: dict[Key, Tensor] = {}
    for key, row in rows:
        sums[key] = row + sums.get(key, 0)
    return sums
