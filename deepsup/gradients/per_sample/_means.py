"""``mean_over``: what one sample's loss is, where the batch's loss is not the plain mean of its samples'."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..._preserve import preserved
from ...supervision._criterion import DeepSupervisionLoss
from ...supervision._errors import SupervisionError
from ...supervision._nested import some_samples, tensors_in
from ...supervision._ranks import sum_over_ranks, this_rank_only
from ...supervision._traits import Traits, loss_name
from ...supervision.scoring._entry import Entry, HeadLoss, mean_of
from ...supervision.scoring._targets import PreparedTarget

MeanOver = Literal["sample", "batch"] | None
Samples = list[tuple[Any, PreparedTarget]]
SampleLoss = Callable[[Any, PreparedTarget], HeadLoss]

_FEWEST_PROBED = 4  # samples
_VALUES_PROBED = 2**16  # more samples are, up to this size


def refuse_joint_losses(criterion: DeepSupervisionLoss, who: str) -> None:
    if criterion.combine is not None:
        raise SupervisionError(f"combine= has no meaning for one sample. Drop it, or drop {who}.")
    if any(Traits(term.loss).spans_batch for term in criterion.terms):
        raise SupervisionError(f"Batch Dice has no meaning for one sample. Set batch_dice=False, or drop {who}.")


def with_batch_divisor(entry: Entry, samples: Samples, count: int) -> SampleLoss:
    """A loss for each sample whose mean over all ranks' ``count`` samples is the loss of their whole batch."""
    traits = samples[0][1].traits
    if entry.spec.per_sample or (traits.is_masked_mean and samples[0][1].mask is None):
        return entry.score_on
    if traits.is_masked_mean:
        whole = sum_over_ranks(torch.stack([prepared.mask.float().mean() for _, prepared in samples]).sum())
        factor = count / (whole + (whole == 0))
        return lambda value, own: HeadLoss(entry.score_on(value, own).loss * own.mask.float().mean() * factor, {})
    if not (traits.is_torchs or traits.is_ours):
        raise SupervisionError(
            f"Head {entry.name!r}: mean_over='batch' needs to know what the loss divides by, which it does for torch's "
            f"losses and those of deepsup.losses, but not for {loss_name(traits.loss)}. Use mean_over='sample'."
        )
    if traits.sums:
        return lambda value, prepared: HeadLoss(entry.score_on(value, prepared).loss * count, {})
    counted = [pixels for value, prepared in samples if (pixels := entry.pixels(value, prepared)) is not None]
    if not counted:
        return entry.score_on
    pixels = sum_over_ranks(torch.stack(counted).sum())
    scale = count * (pixels > 0) / (pixels + (pixels == 0))
    return lambda value, prepared: HeadLoss(entry.scaled(value, prepared, scale), {})


def doubt_mean(entry: Entry, batches_seen: int) -> str | None:
    """A warning, if the mean of the samples' own losses can differ from the batch's loss.

    Looking at values costs time, and on a GPU a wait, so that happens on the first batches and ever more rarely.
    """
    if entry.spec.per_sample:
        return None
    prepared, is_due = entry.prepared(), batches_seen < 8 or batches_seen.bit_count() == 1
    traits, name = prepared.traits, loss_name(entry.term.loss)
    if traits.is_torchs or traits.is_ours or traits.is_masked_mean:
        cause = _known_cause(prepared, is_due)
        return cause and (
            f"With {cause}, {name} on each sample alone does not average to its value on the batch, so the step's "
            "gradient changes. State mean_over='batch' to keep the batch's gradient, or mean_over='sample'."
        )
    if is_due and _differs_on_a_few(entry, batches_seen):
        return (
            f"{name} on each sample alone does not average to its value on the batch, so the step's gradient "
            "changes. If that is meant, state mean_over='sample'."
        )
    return None


def _known_cause(prepared: PreparedTarget, may_look: bool) -> str | None:
    traits, divisor = prepared.traits, prepared.divisor
    if traits.takes_labels and divisor is None and not traits.sums:  # probabilities, which all count alike
        return None
    if prepared.mask is not None:
        return "a mask"
    if may_look and (setting := traits.uneven_by()):
        return setting
    may_look = may_look or (divisor is not None and divisor.is_cpu)
    ignores = may_look and traits.ignore_index is not None and (_widest(prepared.target) == traits.ignore_index).any()
    return "ignored labels" if ignores else None


def _widest(labels: Tensor) -> Tensor:
    """Compared with uint8, -100 would wrap round to 156."""
    return labels if labels.is_floating_point() else labels.long()


def _differs_on_a_few(entry: Entry, turn: int) -> bool:
    samples, prepared = entry.samples(), entry.prepared()
    size = sum(tensor.numel() for tensor in tensors_in(samples[0][0]))
    count = min(len(samples), max(_FEWEST_PROBED, _VALUES_PROBED // max(size, 1)))
    if count < 2:
        return False
    stride = len(samples) // count  # from the whole batch, which may be sorted by length
    which = slice(turn % stride, None, stride)
    head, target, mask = (
        some_samples(x, which, len(samples)) for x in (entry.node.value, prepared.target, prepared.mask)
    )
    with preserved(entry.term, *_modules_behind(entry.term.loss), weights=False), torch.no_grad(), this_rank_only():
        apart = [entry.score_on(*sample) for sample in samples[which]]
        try:
            together: Tensor = entry.score_on(head, prepared.with_only(target, mask)).loss
        except SupervisionError:
            return False  # it is written for one sample
    largest = max(together.abs().item(), *(score.loss.abs().item() for score in apart))
    return bool(together.isfinite()) and not abs(together.item() - mean_of(apart).loss.item()) <= 1e-4 * largest


def _modules_behind(loss: Any) -> list[nn.Module]:
    """Those whose state a method or a closure can change."""
    held = [getattr(loss, "__self__", None)]
    for cell in getattr(loss, "__closure__", None) or ():
        with suppress(ValueError):  # not yet assigned
            held.append(cell.cell_contents)
    return [each for each in held if isinstance(each, nn.Module)]
