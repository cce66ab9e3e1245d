"""Training losses, kept on the device until they are logged, and then checked for NaN all at once."""

import math
from collections import defaultdict
from statistics import fmean

import torch
from torch import Tensor

from ...supervision._engine import Breakdown
from ...supervision._errors import listing
from ...supervision._ranks import from_every_rank, mean_over_ranks
from .._logging import log_scalars
from .._packages import Trainer
from .._setups import logs_after

_LOSS = "head_loss/train/"
_MOST_UNREAD = 200  # batches whose losses may wait on a GPU, however rarely the Trainer logs


class _StepMean:
    """The loss over all ranks and an optimizer step's batches so far, without the host looking at it.

    A scheduler may monitor it at any step, and ranks that saw different values would drift apart.
    """

    def __init__(self) -> None:
        self._step, self._batches = -1, 0
        self._sum: Tensor | float = 0.0

    def add(self, step: int, loss: Tensor) -> Tensor:
        if step != self._step:
            self._step, self._batches, self._sum = step, 0, 0.0
        self._sum, self._batches = mean_over_ranks(loss) + self._sum, self._batches + 1
        return self._sum / self._batches


class Curves:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._unread: list[tuple[int, list[str], list[str], Tensor]] = []
        self._weights: dict[str, float | Tensor] = {}
        self._step = -1
        self._values: dict[str, list[float]] = defaultdict(list)
        self._on_device = _StepMean()

    def add(self, step: int, breakdown: Breakdown) -> None:
        with torch.no_grad():
            values = torch.stack([breakdown.total, *breakdown.losses.values(), *breakdown.parts.values()])
        self._unread.append((step, list(breakdown.losses), list(breakdown.parts), values))
        self._weights = breakdown.weights
        is_free = _reads_for_free(values)
        if not is_free:
            self._trainer.callback_metrics["train/loss"] = self._on_device.add(step, values[0])
        if is_free or len(self._unread) >= _MOST_UNREAD:
            self.read()

    def log_after(self, step: int) -> None:
        """At the end of the batch that began at this optimizer step."""
        if logs_after(self._trainer, step):
            self.read()
            losses = {tag: sum(values) / len(values) for tag, values in self._values.items()}
            weights = {f"head_weight/{name}": float(weight) for name, weight in self._weights.items()}
            log_scalars(self._trainer, losses | weights, step)

    def read(self) -> None:
        """Fetch all unread losses from the device and the other ranks. If one is not finite, every rank raises."""
        if not self._unread:
            return
        unread, self._unread = self._unread, []
        numbers = iter(torch.cat([values for *_, values in unread]).tolist())
        own = [(step, heads, parts, [next(numbers) for _ in range(len(v))]) for step, heads, parts, v in unread]
        for batch in zip(*from_every_rank(own), strict=True):
            step = batch[0][0]
            if step != self._step:
                self._step, self._values = step, defaultdict(list)
            _refuse_non_finite(step, [(heads, values) for _, heads, _, values in batch])
            for _, heads, parts, (total, *values) in batch:
                self._values["train/loss"].append(total)
                for name, value in zip(heads + parts, values, strict=True):
                    self._values[_LOSS + name].append(value)
        # Set directly: self.log takes longer than the criterion's whole bookkeeping.
        loss = self._trainer.progress_bar_metrics["train/loss"] = fmean(self._values["train/loss"])
        self._trainer.callback_metrics["train/loss"] = torch.tensor(loss)


def _reads_for_free(loss: Tensor) -> bool:
    """Whether looking at the loss now stalls no device, so that a NaN can stop the very step that made it."""
    return loss.is_cpu


def _refuse_non_finite(step: int, ranks: list[tuple[list[str], list[float]]]) -> None:
    if all(math.isfinite(values[0]) for _, values in ranks):
        return
    places = []
    for rank, (heads, (_, *values)) in enumerate(ranks):
        if bad := [head for head, value in zip(heads, values, strict=False) if not math.isfinite(value)]:
            places.append(f"head {listing(bad)}" + (f" on rank {rank}" if len(ranks) > 1 else ""))
    raise FloatingPointError(
        f"The loss of {' and '.join(places) or 'all heads combined'} is not finite at step {step}. Training has "
        "stopped; the checkpoints so far are good. Look for NaN in the data, lower the learning rate, or run "
        "deepsup-check."
    )
