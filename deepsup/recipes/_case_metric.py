"""Metrics that remember what each sample added to them, so that one pass gives a score and its interval."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric


class CaseMetric(Metric):
    """A metric whose score is Σ totals / Σ counts over the samples. A sample whose count is 0 has no score."""

    _score: ClassVar[str | None] = None  # its key, where ``compute`` returns a dict
    is_differentiable = False
    full_state_update = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._terms: list[Tensor] = []  # no state, as it stays on its rank

    def reset(self) -> None:
        super().reset()
        self._terms = []

    def _note(self, totals: Tensor, counts: Tensor) -> None:
        self._terms.append(torch.stack([totals.detach().float(), counts.float()], -1).view(-1, 2))


def terms_by_sample(name: str, metric: CaseMetric) -> tuple[str, list[list[float]]]:
    """The score's name, and the total and the count of each sample that this rank has given the metric, in order."""
    return metric._score or name, torch.cat(metric._terms).tolist() if metric._terms else []  # noqa: SLF001
