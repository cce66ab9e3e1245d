"""The benchmark's summaries of counts ``(..., 4)``: found, marked, right and predicted pixels."""

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Shares = NDArray[np.float64]


def precision_recall(counts: Counts) -> tuple[Shares, Shares]:
    found, marked, right, predicted = np.moveaxis(counts, -1, 0)
    return right / np.maximum(predicted, 1), found / np.maximum(marked, 1)


def f_measure(precision: Shares, recall: Shares) -> Shares:
    total = precision + recall
    return np.asarray(2 * precision * recall / np.where(total > 0, total, 1))


def best_f(counts: Counts) -> float:
    """The greatest F along the curve of ``(thresholds, 4)`` counts, which is straight between thresholds."""
    knots = np.arange(len(counts))
    between = np.linspace(0, knots[-1], 99 * knots[-1] + 1)
    return float(f_measure(*(np.interp(between, knots, axis) for axis in precision_recall(counts))).max())


def best_row(counts: Counts) -> Counts:
    """The counts at the threshold of greatest F; of several, the highest."""
    return np.asarray(counts[::-1][f_measure(*precision_recall(counts[::-1])).argmax()])


def average_precision(counts: Counts) -> float:
    """0.01 × the sum of the precision at recall 0, 0.01 … 1, which is 0 beyond the curve's ends."""
    precision, recall = precision_recall(counts)
    recall, first = np.unique(recall, return_index=True)
    if len(recall) < 2:
        return 0.0
    return float(np.interp(np.arange(101) / 100, recall, precision[first], left=0, right=0).sum() / 100)
