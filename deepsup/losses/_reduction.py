"""From sums over pixels to losses, for several heads at once and over all ranks."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..supervision._ranks import sum_over_ranks
from ..supervision._sample_scores import SampleScores
from ._kernels._tiles import times


@dataclass
class Exchange:
    """The one exchange between ranks that some heads need. Given its ``totals``, it repeats without the others."""

    ranks: int
    totals: Tensor | None = None

    def __call__(self, own: Tensor) -> Tensor:
        """DDP averages gradients where a total needs their sum, so the gradient is scaled by the number of ranks."""
        if self.ranks == 1:
            return own
        if self.totals is None:
            self.totals = sum_over_ranks(own)
        return self.totals + self.ranks * (own - own.detach()) if own.requires_grad else self.totals


class Dice(NamedTuple):
    """The arguments of a Dice term.

    Attributes:
        class_weight: ``(C, 1)``.
        may_skip_samples: A mask or an ignored label can leave a sample nothing to count.
    """

    factor: float
    smooth: float
    spans_batch: bool
    include_background: bool
    class_weight: Tensor | None
    may_skip_samples: bool

    def misses(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each class: 1 − Dice, its denominator, and Σ w·p + Σ w·t."""
        classes = sums.shape[-1] // 3
        overlap, predicted, _, volume, _ = sums.split_with_sizes([classes, classes, 1, classes, 1], -1)
        size = predicted + volume
        denominator = size + self.smooth if self.smooth else divisor(size)
        return torch.sub(size, overlap, alpha=2) / denominator, denominator, size

    def shares(self, like: Tensor) -> tuple[float, Tensor | None]:
        """What each class's 1 − Dice counts in a sample's loss: a factor for all, and perhaps one for each."""
        classes = like.shape[-1]
        scored = classes if self.include_background or classes == 1 else classes - 1
        # As in MONAI, a lone class has no other to be weighed against.
        weight = self.class_weight.squeeze(1) if self.class_weight is not None and scored > 1 else None
        if scored < classes:
            weight = times(torch.arange(classes, device=like.device).clamp_max(1), weight)
        return self.factor / scored, weight


class Reduced(NamedTuple):
    """One value for each head. ``slopes``, ``(B, H, any)``, are the losses' gradients at the kernel's sums."""

    losses: Tensor
    slopes: Tensor


class Reduction(NamedTuple):
    """A Dice term, if any, plus ``factor`` times the mean of the pixels' own losses.

    Attributes:
        is_sum: The pixels' losses are summed, on this rank alone. Else the batches of all ranks count as one.
    """

    dice: Dice | None = None
    factor: float = 1.0
    is_sum: bool = False

    def by_sample(self, sums: Tensor) -> SampleScores:
        """Each sample's scores, from one head's ``(B, any)`` sums. Batch Dice is taken for each sample by itself."""
        scores = SampleScores.of_pixels(_by(sums[:, 2 * (sums.shape[1] // 3)], self.factor), sums[:, -1])
        if self.dice is None:
            return scores
        misses, _, size = self.dice.misses(sums)
        factor, weight = self.dice.shares(misses)
        return scores._replace(own=times(misses, weight).sum(1) * factor, takes_part=_takes_part(size, sums))

    def apply(self, sums: Tensor, exchange: Exchange) -> Reduced:
        """``sums`` is ``(B, H, any)``: for each sample and head the kernel's sums, and then the known ones."""
        if self.dice is not None:
            return self._with_dice(self.dice, sums, exchange)
        classes = sums.shape[2] // 3  # 0, unless the kernel gives Dice's sums unasked
        total, pixels = exchange(sums.sum(0)[:, 2 * classes :: classes + 1]).unbind(1)
        scale = self._scale(pixels)
        losses, slopes = total * scale, _for_each_sample(_by(scale, exchange.ranks), sums)
        return Reduced(losses, F.pad(slopes, (2 * classes, 0)) if classes else slopes)

    def _with_dice(self, dice: Dice, sums: Tensor, exchange: Exchange) -> Reduced:
        batch, classes, pooled = len(sums), sums.shape[2] // 3, sums.sum(0)
        if dice.spans_batch:
            pooled = exchange(pooled)
            sums = pooled[None]
        misses, denominator, size = dice.misses(sums)
        factor, weight = dice.shares(misses)
        missed, total, pixels = times(misses, weight).sum((0, 2)), pooled.select(1, 2 * classes), pooled.select(1, -1)
        steepness = times(denominator.reciprocal(), weight)
        if dice.spans_batch or (exchange.ranks == 1 and not dice.may_skip_samples):
            factor /= max(len(sums), 1)
        else:
            samples = _takes_part(size, sums).sum(0)
            if exchange.ranks > 1:
                missed, samples, total, pixels = exchange(torch.stack([missed, samples, total, pixels], 1)).unbind(1)
            missed, steepness = missed / divisor(samples), steepness / divisor(samples)[:, None]
        scale = self._scale(pixels)
        pixel_terms, steepness = total * scale, steepness * (factor * exchange.ranks)
        at_total = _for_each_sample(_by(scale, exchange.ranks), sums)
        slopes = torch.cat([-2 * steepness, torch.addcmul(steepness, steepness, misses, value=-1), at_total], 2)
        return Reduced(
            pixel_terms.add(missed, alpha=factor), slopes.expand(batch, -1, -1) if dice.spans_batch else slopes
        )

    def _scale(self, pixels: Tensor) -> Tensor:
        """The mean of no pixels is 0, and so is its gradient."""
        if self.is_sum:
            return torch.full_like(pixels, self.factor)
        return _by(pixels.masked_fill(pixels == 0, torch.inf).reciprocal(), self.factor)


def divisor(count: Tensor) -> Tensor:
    """``count``, or 1 where nothing counts."""
    return count + (count == 0)


def _takes_part(size: Tensor, sums: Tensor) -> Tensor:
    """1 for a sample with a pixel that counts. Class weights can zero the count, and a sigmoid can underflow."""
    return (size.sum(-1) + sums[..., -1] != 0).to(sums.dtype)


def _for_each_sample(values: Tensor, sums: Tensor) -> Tensor:
    return values.unsqueeze(1).expand(sums.shape[0], -1, -1)


def _by(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values * factor
