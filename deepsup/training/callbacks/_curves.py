"""Training losses, kept on the device until they are logged, and then checked for NaN all at once."""

import math
from collections import defaultdict
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor

from ...supervision._engine import Breakdown
from ...supervision._errors import listing
from ...supervision._nested import widen
from ...supervision._ranks import from_every_rank, mean_over_ranks, world_size
from .._logging import log_scalars
from .._packages import Trainer
from .._setups import logs_after, loss_scale, scaler_of

_TOTAL, _LOSS = "train/loss", "head_loss/train/"
_MOST_UNREAD = 400  # two for each of the 200 batches whose losses may wait on a GPU, however rarely the Trainer logs


class Curves:
    """``train/loss`` is what an optimizer step sent backward. The heads' losses are means over the calls."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._unread: list[tuple[int, list[str], Tensor]] = []  # a step, tags, and a total followed by the tags' values
        self._weights: dict[str, float | Tensor] = {}
        self._totals: list[Tensor] = []
        self._sent: Tensor | None = None
        self._step = -1
        self._values: dict[str, list[float]] = defaultdict(list)
        self._on_device: tuple[int, int, Tensor | float] = (-1, 0, 0.0)  # a step, its batches so far, and their sum

    def add_call(self, step: int, breakdown: Breakdown) -> None:
        named = {**breakdown.losses, **breakdown.parts}
        with torch.no_grad():
            values = torch.stack([breakdown.total, *named.values()])
        self._weights = breakdown.weights
        self._totals.append(values[0])
        self._add(step, [_LOSS + name for name in named], values)

    def add_backward(self, loss: Tensor) -> None:
        """Lightning has divided it by the batches that it accumulates, and a GradScaler has multiplied it."""
        trainer = self._trainer
        if loss.numel() > 1:  # the second stage of a backward that was cut in two
            return
        sent = widen(loss.detach().reshape(()))
        sent = sent if scaler_of(trainer) is None else sent / loss_scale(trainer, sent)
        if trainer.lightning_module.automatic_optimization:
            self._sent = sent * trainer.accumulate_grad_batches
        else:
            self._sent = sent if self._sent is None else self._sent + sent

    def end_batch(self, step: int) -> None:
        """Log the batch that began at this optimizer step. One without a backward has its calls' totals."""
        totals, sent, self._totals, self._sent = self._totals, self._sent, [], None
        if totals:
            loss = torch.stack(totals).mean() if sent is None else sent
            if not _reads_for_free(loss):
                self._show_unread(step, loss)
            self._add(step, [_TOTAL], loss.expand(2))
        if logs_after(self._trainer, step):
            self.read()
            losses = {tag: fmean(values) for tag, values in self._values.items()}
            losses |= {_TOTAL: self._read_loss()} if _TOTAL in losses else {}
            weights = {f"head_weight/{name}": float(weight) for name, weight in self._weights.items()}
            log_scalars(self._trainer, losses | weights, step)

    def read(self) -> None:
        """Fetch all unread losses from the device and the other ranks. If one is not finite, every rank raises."""
        if not self._unread:
            return
        unread, self._unread = self._unread, []
        numbers = iter(torch.cat([values for *_, values in unread]).tolist())
        own = [(step, tags, list(islice(numbers, len(values)))) for step, tags, values in unread]
        for ranks in zip(*from_every_rank(own), strict=True):
            step = ranks[0][0]
            if step != self._step:
                self._step, self._values = step, defaultdict(list)
            _refuse_non_finite(step, [(tags, values) for _, tags, values in ranks])
            for _, tags, (_, *values) in ranks:
                for tag, value in zip(tags, values, strict=True):
                    self._values[tag].append(value)
        if _TOTAL in self._values:  # set directly: self.log takes longer than the criterion's whole bookkeeping
            loss = self._trainer.progress_bar_metrics[_TOTAL] = self._read_loss()
            self._trainer.callback_metrics[_TOTAL] = torch.tensor(loss)

    def _read_loss(self) -> float:
        values, ranks = self._values[_TOTAL], world_size()
        return sum(values) / ranks / self._divisor(len(values) // ranks)

    def _show_unread(self, step: int, loss: Tensor) -> None:
        """A scheduler may monitor the loss at any step, and ranks that saw different values would drift apart."""
        _, batches, total = self._on_device if step == self._on_device[0] else (step, 0, 0.0)
        total = mean_over_ranks(loss) + total
        self._on_device = step, batches + 1, total
        self._trainer.callback_metrics[_TOTAL] = total / self._divisor(batches + 1)

    def _divisor(self, batches: int) -> int:
        """What the batches' sum is divided by. Under manual optimization, the user's losses are divided already."""
        return max(batches, 1) if self._trainer.lightning_module.automatic_optimization else 1

    def _add(self, step: int, tags: list[str], values: Tensor) -> None:
        self._unread.append((step, tags, values))
        if _reads_for_free(values) or len(self._unread) >= _MOST_UNREAD:
            self.read()


def _reads_for_free(loss: Tensor) -> bool:
    """Whether looking at the loss now stalls no device, so that a NaN can stop the very step that made it."""
    return loss.is_cpu


def _refuse_non_finite(step: int, ranks: list[tuple[list[str], list[float]]]) -> None:
    if all(math.isfinite(values[0]) for _, values in ranks):
        return
    places = []
    for rank, (tags, (_, *values)) in enumerate(ranks):
        bad = [tag for tag, value in zip(tags, values, strict=True) if tag != _TOTAL and not math.isfinite(value)]
        if bad := [tag.removeprefix(_LOSS) for tag in bad]:
            places.append(f"head {listing(bad)}" + (f" on rank {rank}" if len(ranks) > 1 else ""))
    raise FloatingPointError(
        f"The loss of {' and '.join(places) or 'the whole step'} is not finite at step {step}. Training has "
        "stopped; the checkpoints so far are good. Look for NaN in the data, lower the learning rate, or run "
        "deepsup-check."
    )
