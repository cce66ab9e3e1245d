"""Where samples leave under given thresholds, and the thresholds that save the most for a given loss of accuracy."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...supervision._errors import SupervisionError, describe

_LEVELS = 1 - torch.logspace(-6, 0, 300, device="cpu")


class Predictions(NamedTuple):
    """For each head and sample, ``(heads, N)``: the top probability, and whether the top class is right."""

    confidence: Tensor
    right: Tensor

    @classmethod
    def of(cls, logits: Sequence[Tensor], labels: Tensor) -> "Predictions":
        stacked = torch.stack([head.float() for head in logits])
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.shape != stacked.shape[1:2]:
            raise SupervisionError(
                f"Exits need one class number for each sample, but the labels are {describe(labels)}."
            )
        labels = labels.to(stacked.device)
        if (labels >= stacked.shape[2]).any():
            raise SupervisionError(
                f"The heads have {stacked.shape[2]} classes, but a label is {int(labels.max())}. Count classes from 0, "
                "and mark a sample without one by a negative label."
            )
        counted = labels >= 0
        return cls(confidence(stacked)[:, counted].cpu(), (stacked.argmax(2) == labels)[:, counted].cpu())

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        if not sum(part.right.numel() for part in parts):
            raise SupervisionError("Exits need labelled samples, but there are none. Check the loader and its labels.")
        return cls(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))

    def exits(self, thresholds: Tensor) -> Tensor:
        """Each sample's first head that is sure enough, or else the last."""
        stays = ~(self.confidence[:-1] >= thresholds[:, None])
        return stays.long().cumprod(0).sum(0)

    def right_at(self, exits: Tensor) -> Tensor:
        return self.right.gather(0, exits[None])[0]


def confidence(logits: Tensor) -> Tensor:
    return logits.softmax(-1, torch.float32).amax(-1)


def choose(predictions: Predictions, flops: Sequence[float], max_drop: float) -> Tensor:
    """The cheapest thresholds whose loss of accuracy, plus its standard error, is at most ``max_drop``.

    Without that margin, thresholds that just fit these samples would miss on new ones more often than not.
    """
    if not 0 <= max_drop < 1:
        raise SupervisionError(f"max_drop is a share of the samples, 0.005 for half a point, but is {max_drop}.")
    costs = torch.tensor(flops, dtype=torch.float64) / max(flops[-1], 1)

    def mean_cost(thresholds: Tensor) -> float:
        exits = predictions.exits(thresholds)
        lost = predictions.right[-1].double() - predictions.right_at(exits).double()
        margin = (lost.count_nonzero() + (exits < len(flops) - 1).any()).sqrt()  # a few samples may lose none by luck
        return costs[exits].mean().item() if lost.sum() + margin <= max_drop * len(lost) else math.inf

    best = min([torch.full((len(flops) - 1,), math.inf), *_candidates(predictions, costs)], key=mean_cost)
    for head in range(len(best)):  # what is left of max_drop goes to one head after the other
        best = min([best, *(best.index_fill(0, torch.tensor(head), level) for level in _LEVELS)], key=mean_cost)
    return best


def _candidates(predictions: Predictions, costs: Tensor) -> Iterator[Tensor]:
    """One threshold for all heads; and each head's own, at many prices of a wrong prediction in FLOPs."""
    count = len(costs) - 1
    for level in _LEVELS:
        yield level.repeat(count)
    ranked, order = predictions.confidence[:-1].nan_to_num(0).sort(descending=True)
    # Halfway to the next sample, which rounding in another batch won't cross.
    bounds = (ranked + torch.cat([ranked[:, 1:], torch.zeros(count, 1)], 1)) / 2
    thresholds = torch.full((count,), math.inf)
    for price in torch.logspace(3, -1, 100).tolist():
        charged = costs[:, None] + price * ~predictions.right
        for head in [*reversed(range(count))] * 2:
            thresholds[head] = math.inf
            exits = predictions.exits(thresholds)
            saved = (charged.gather(0, exits[None])[0] - charged[head]) * (exits > head)
            total = saved[order[head]].cumsum(0).masked_fill(bounds[head] >= ranked[head], 0)  # ties leave together
            if total.max() > 0:
                thresholds[head] = bounds[head, total.argmax()]
        yield thresholds.clone()
