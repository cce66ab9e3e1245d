"""The boundary benchmark of BSDS500, and a quick stand-in for it."""

import math
import multiprocessing
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import rich
import torch
import torch.nn.functional as F
from rich.progress import track
from torch import Tensor
from torchmetrics import Metric

from deepsup.recipes.edges import _scores
from deepsup.recipes.edges._matching import TOLERANCE, count_matches
from deepsup.recipes.edges._thinning import suppress

# Less work than this (pixels, over all maps and annotators) is done before a process could start.
_WORTH_PROCESSES = 2_000_000


class BoundaryF(Metric):
    """ODS, OIS and AP as the BSDS500 benchmark defines them (Arbeláez et al. 2011).

    At each threshold ``k / (thresholds + 1)`` a map is thinned, then matched one to one with each annotator's
    boundaries, within 0.0075 of the image's diagonal. ``update`` only stores the maps. ``compute`` matches
    them, in as many processes as torch has threads, and shows its progress on a terminal.

    Args:
        thresholds: how many points the precision-recall curve has.
        nms: suppress non-maxima first. Turn it off for maps that are thin already.

    >>> line = torch.zeros(200, 200)
    >>> line[20:180, 100] = 1
    >>> metric = BoundaryF(nms=False)
    >>> metric.update([line.roll(2, dims=1)], [line.bool()[None]])
    >>> metric.compute()["ods"]
    tensor(1.)
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    counts: Tensor
    best_counts: Tensor
    levels: list[Tensor]
    people: list[Tensor]  # the annotators' boundaries, under the name that stored metrics have

    def __init__(self, thresholds: int = 99, nms: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(thresholds, int) or not 0 < thresholds < 2**15:
            raise ValueError(f"thresholds is a count from 1 to 32767, such as 99; got {thresholds!r}.")
        self.thresholds, self.nms = thresholds, nms
        self.add_state("counts", torch.zeros(thresholds, 4, dtype=torch.int64), "sum")
        self.add_state("best_counts", torch.zeros(4, dtype=torch.int64), "sum")
        self.add_state("levels", [], None)
        self.add_state("people", [], None)

    def update(self, maps: Iterable[Tensor], boundaries: Iterable[Tensor]) -> None:
        """Add images: for each an ``(H, W)`` map of probabilities, and ``(annotators, H, W)`` booleans."""
        for edges, annotators in _pairs(maps, boundaries):
            self.levels.append(_levels(suppress(edges) if self.nms else edges, self.thresholds))
            self.people.append(annotators.bool().cpu())

    def sync(self, *args: Any, **kwargs: Any) -> None:
        # torchmetrics calls this before every compute. Each rank matches its own images; only counts travel.
        self._match()
        super().sync(*args, **kwargs)

    def compute(self) -> dict[str, Tensor]:
        """``ods`` and ``ois``, the F at the data set's best threshold and at each image's, and ``ap``."""
        counts = self.counts.cpu().numpy()
        scores = {
            "ods": _scores.best_f(counts),
            "ois": float(_scores.f_measure(*_scores.precision_recall(self.best_counts.cpu().numpy()))),
            "ap": _scores.average_precision(counts),
        }
        return {name: torch.tensor(score, device=self.device) for name, score in scores.items()}

    def curve(self) -> tuple[Tensor, Tensor]:
        """Precision and recall at each threshold, lowest first. Like ``compute``, every rank must call it."""
        precision, recall = _scores.precision_recall(totals_of(self))
        return torch.from_numpy(precision), torch.from_numpy(recall)

    def _match(self) -> None:
        if not self.levels:
            return
        levels, annotators = ([tensor.cpu().numpy() for tensor in state] for state in (self.levels, self.people))
        count = partial(count_matches, thresholds=self.thresholds)
        workers = min(torch.get_num_threads(), len(levels))
        worthwhile = workers > 1 and sum(array.size for array in annotators) >= _WORTH_PROCESSES
        with ExitStack() as stack:
            if worthwhile and not multiprocessing.current_process().daemon:
                pool = ProcessPoolExecutor(workers)
                stack.callback(pool.shutdown, cancel_futures=True)
                results = pool.map(count, levels, annotators)
            else:
                results = map(count, levels, annotators)
            shown = rich.get_console().is_terminal
            images = list(track(results, "Matching boundaries", len(levels), transient=True) if shown else results)
        self.counts = self.counts + self.counts.new_tensor(sum(images))
        self.best_counts = self.best_counts + self.counts.new_tensor(sum(map(_scores.best_row, images)))
        self.levels, self.people = [], []


class RelaxedF(Metric):
    """``BoundaryF``'s ODS without the one-to-one rule: any pixel within the tolerance is a match.

    It is a few points higher, and far cheaper. ``update`` takes what ``BoundaryF``'s does.

    >>> line = torch.zeros(200, 200)
    >>> line[20:180, 100] = 1
    >>> RelaxedF()([line], [line.bool()[None]])
    tensor(1.)
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    counts: Tensor

    def __init__(self, thresholds: int = 99) -> None:
        super().__init__()
        self.thresholds = thresholds
        self.add_state("counts", torch.zeros(thresholds, 4, dtype=torch.int64), "sum")

    def update(self, maps: Iterable[Tensor], boundaries: Iterable[Tensor]) -> None:
        for edges, annotators in _pairs(maps, boundaries):
            levels, votes = _levels(suppress(edges), self.thresholds), annotators.cpu().sum(0, dtype=torch.int16)
            # At least a pixel, or small scenes would allow no slack at all.
            radius = max(1.0, TOLERANCE * math.hypot(*edges.shape))
            marked = votes > 0
            found = _dilate(levels, radius)[marked].repeat_interleave(votes[marked].long())
            columns = (
                self._reaching(found),
                torch.full((self.thresholds,), len(found)),
                self._reaching(levels[_dilate(votes, radius) > 0]),
                self._reaching(levels.flatten()),
            )
            self.counts += torch.stack(columns, dim=1).to(self.device)

    def compute(self) -> Tensor:
        return torch.tensor(_scores.best_f(self.counts.cpu().numpy()), device=self.device)

    def _reaching(self, levels: Tensor) -> Tensor:
        return len(levels) - levels.bincount(minlength=self.thresholds + 1).cumsum(0)[:-1]


def _pairs(maps: Iterable[Tensor], boundaries: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    maps, boundaries = list(maps), list(boundaries)
    if len(maps) != len(boundaries):
        raise ValueError(f"Got {len(maps)} maps and {len(boundaries)} sets of boundaries. Give one for each.")
    for index, (edges, annotators) in enumerate(zip(maps, boundaries, strict=True)):
        if edges.ndim != 2 or annotators.shape[1:] != edges.shape:
            raise ValueError(
                f"Image {index}: expected a map (H, W) and boundaries (annotators, H, W), "
                f"got {tuple(edges.shape)} and {tuple(annotators.shape)}."
            )
        low, high = (float(value) for value in edges.detach().float().aminmax())
        if not 0 <= low <= high <= 1:
            raise ValueError(
                f"Image {index}: a map holds probabilities, but this one runs from {low:g} to {high:g}. "
                "Take the sigmoid of logits, and divide an 8-bit image by 255."
            )
    return zip((edges.detach() for edges in maps), boundaries, strict=True)


def _levels(edges: Tensor, thresholds: int) -> Tensor:
    """How many of the thresholds each pixel reaches, on the CPU."""
    # Rounded as the map's values were, so that a value of 0.7 reaches the threshold 0.7.
    steps = (torch.arange(1, thresholds + 1, dtype=torch.float64) / (thresholds + 1)).float()
    return torch.bucketize(edges.cpu().float().contiguous(), steps, right=True).to(torch.int16)


def _dilate(plane: Tensor, radius: float) -> Tensor:
    """The maximum over a disc round each pixel, of values that are at least 0."""
    reach, (height, width) = int(radius), plane.shape
    padded, result = F.pad(plane, [reach] * 4), plane.clone()
    for y in range(2 * reach + 1):
        for x in range(2 * reach + 1):
            if math.hypot(y - reach, x - reach) <= radius:
                torch.maximum(result, padded[y : y + height, x : x + width], out=result)
    return result


def totals_of(metric: BoundaryF) -> _scores.Counts:
    """The counts at each threshold, over all ranks."""
    with metric.sync_context(should_sync=metric.sync_on_compute):
        return metric.counts.cpu().numpy()
