"""Which way a score is better, how sure it is, and whether two sets of scores differ."""

import re
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

_LOWER = re.compile(r"loss|error|distance|hausdorff|\b(hd(95)?|mae|r?mse|ece|perplexity)\b")
_HIGHER = re.compile(
    r"dice|iou|jaccard|accuracy|precision|recall|auroc|auc|\b(acc|map|ap|f1?|ods|ois|pck|r2|psnr|ssim)\b"
)


def direction_of(score: str) -> Literal["min", "max"] | None:
    """Whether a lower or a higher score is better, if its name tells. A head's or a class's name is passed over."""
    name = re.sub(r"^(val|test)/", "", score).partition("/")[0].lower().replace("_", " ")
    return "min" if _LOWER.search(name) else "max" if _HIGHER.search(name) else None


class Interval(NamedTuple):
    """A difference of means, and half the width of its 95% interval. That is ``None`` where one run can't tell."""

    difference: float
    margin: float | None


def paired(differences: Sequence[float]) -> Interval:
    """Student's t."""
    count, mean = len(differences), statistics.fmean(differences)
    return Interval(mean, _t(count - 1) * statistics.stdev(differences) / count**0.5 if count > 1 else None)


def unpaired(ours: Sequence[float], theirs: Sequence[float]) -> Interval:
    """Welch's t."""
    difference = statistics.fmean(ours) - statistics.fmean(theirs)
    if min(len(ours), len(theirs)) < 2:
        return Interval(difference, None)
    a, b = (statistics.variance(each) / len(each) for each in (ours, theirs))
    if a + b == 0:
        return Interval(difference, 0.0)
    return Interval(
        difference, _t((a + b) ** 2 / (a * a / (len(ours) - 1) + b * b / (len(theirs) - 1))) * (a + b) ** 0.5
    )


def bootstrap(totals: np.ndarray, counts: np.ndarray) -> tuple[float, float] | None:
    """The 95% interval of Σ totals / Σ counts, which have an entry for each group. ``None`` without any spread.

    Plain percentiles are too narrow for few groups, so they are widened as Student's t widens a normal interval.
    """
    groups = len(totals)
    if groups < 2 or np.ptp(totals / counts) == 0:
        return None
    low, high = stats.bootstrap(
        (totals, counts),
        lambda totals, counts, axis: totals.sum(axis) / counts.sum(axis),
        paired=True,
        vectorized=True,
        n_resamples=5000,
        batch=max(1, 2**22 // groups),
        method="percentile",
        confidence_level=1 - 2 * stats.norm.sf(_t(groups - 1) * (groups / (groups - 1)) ** 0.5),
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)


def _t(freedom: float) -> float:
    """The value that |t| exceeds one time in twenty."""
    return float(stats.t.ppf(0.975, freedom))
