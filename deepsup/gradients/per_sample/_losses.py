"""Each sample's loss ``Lᵢ`` on each head, with its gradient already taken as far as that head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..._preserve import preserved
from ...supervision._criterion import DeepSupervisionLoss
from ...supervision._errors import SupervisionError
from ...supervision._known_gradient import KnownGradient
from ...supervision._nested import map_tensors, sample_count, tensors_in, widen
from ...supervision._ranks import from_every_rank, sum_over_ranks, this_rank_only, world_size
from ...supervision._sample_scores import shares_over_ranks
from ...supervision._traits import Traits, loss_name
from ...supervision.scoring._entry import Entry, HeadLoss
from ...supervision.scoring._step import score_entries
from ._loop import FIRST_ORDER, one_by_one

MeanOver = Literal["batch", "sample"] | None

# A loop may make a new SampleGradients at every step, so this is kept by term: the loss that was compared.
_compared: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


class SampleLosses(NamedTuple):
    """One call of the criterion.

    Attributes:
        shares: For each entry, each sample's summand in its score: ``Lᵢ / mean_size``, shape ``(B,)``.
        scores: Their sums. DDP's mean of these over ranks is the mean of ``Lᵢ`` over all samples.
        mean_size: The mean number of samples on a rank.
    """

    shares: dict[str, Tensor]
    scores: dict[str, HeadLoss]
    mean_size: float


def refuse_joint_losses(criterion: DeepSupervisionLoss, who: str) -> None:
    if criterion.combine is not None:
        raise SupervisionError(f"combine= has no meaning for one sample. Drop it, or drop {who}.")
    if any(Traits(term.loss).spans_batch for term in criterion.terms):
        raise SupervisionError(f"Batch Dice has no meaning for one sample. Set batch_dice=False, or drop {who}.")


def sample_losses(entries: Sequence[Entry], mean_over: MeanOver) -> SampleLosses:
    """The results hold their gradients at the heads, and hand them to the network in its one backward."""
    mean_size = int(sum_over_ranks(torch.tensor(_batch_size(entries), device="cpu"))) / world_size()
    known = [] if mean_over == "sample" else list(filter(_has_known_shares, entries))
    others = [entry for entry in entries if entry not in known]
    found = _in_one_pass([entry for entry in known if not entry.is_local])
    with this_rank_only():
        found |= _in_one_pass([entry for entry in known if entry.is_local])
    found |= {name: (losses / mean_size, score) for name, (losses, score) in one_by_one(others).items()}
    if mean_over != "sample" and mean_size > 1:
        _refuse_other_means([entry for entry in others if not entry.is_local])
    scores = {name: score._replace(loss=shares.sum()) for name, (shares, score) in found.items()}
    return SampleLosses({name: shares for name, (shares, _) in found.items()}, scores, mean_size)


def weighted(values: Tensor, factor: float) -> Tensor:
    """The usual factor of 1 costs no launch."""
    return values if factor == 1 else values * factor


def _batch_size(entries: Sequence[Entry]) -> int:
    sizes = {}
    for entry in entries:
        try:
            sizes[entry.name] = sample_count(entry.node.value)
        except SupervisionError as error:
            raise entry.named(error) from None
    size, *other_sizes = set(sizes.values())
    if other_sizes:
        found = ", ".join(f"{name!r} has {each}" for name, each in sizes.items())
        raise SupervisionError(f"The heads differ in their number of samples: {found}. Put the batch axis first.")
    return size


def _has_known_shares(entry: Entry) -> bool:
    """Whether the loss is torch's or ours, and nothing but the head gets a gradient from it."""
    prepared = entry.prepared()
    inputs = [*entry.term.parameters(), *tensors_in([prepared.target, prepared.mask])]
    inputs += tensors_in(getattr(entry.term.loss, "keywords", None))
    is_known = (prepared.traits.scores_samples or prepared.traits.is_ours) and isinstance(entry.node.value, Tensor)
    return is_known and not entry.spec.per_sample and not any(tensor.requires_grad for tensor in inputs)


def _in_one_pass(entries: list[Entry]) -> dict[str, tuple[Tensor, HeadLoss]]:
    """Each sample's share of the batch's loss, whose gradient has a row for each sample."""
    if not entries:
        return {}
    heads = {entry.name: entry.node.value for entry in entries}
    leaves = {name: widen(head.detach()).requires_grad_(head.requires_grad) for name, head in heads.items()}
    scores = score_entries([replace(entry, node=replace(entry.node, value=leaves[entry.name])) for entry in entries])
    with torch.no_grad():
        shares = shares_over_ranks([by_sample() for name in heads if (by_sample := scores[name].by_sample)])
    values = dict(zip(heads, weighted(shares, world_size()), strict=True))
    if losses := {name: scores[name].loss for name in heads if scores[name].loss.requires_grad}:
        seeds = [shares.new_ones(())] * len(losses)
        gradients = torch.autograd.grad(list(losses.values()), [leaves[name] for name in losses], seeds)
        for name, rows in zip(losses, gradients, strict=True):
            values[name] = KnownGradient.apply(values[name], [rows], FIRST_ORDER, heads[name])
    return {name: (values[name], scores[name]) for name in heads}


def _refuse_other_means(entries: list[Entry]) -> None:
    """A loss that was called on each sample alone must average to its value on the batch. One batch is compared."""
    new = [e for e in entries if not e.spec.per_sample and _compared.get(e.term) != id(e.term.loss)]
    if not new:
        return
    for rank in from_every_rank([(entry.name, loss_name(entry.term.loss)) for entry in new if _differs(entry)]):
        for head, loss in rank:
            raise SupervisionError(
                f"Head {head!r}: {loss} on each sample alone does not average to what it is on the batch, as with "
                "class weights, ignored pixels or random numbers inside it, so per-sample backward would change the "
                "step. Give the term a loss of torch's or of deepsup.losses as it is, or state mean_over='sample'."
            )
    _compared.update({entry.term: id(entry.term.loss) for entry in new})


def _differs(entry: Entry) -> bool:
    """Whether the samples' mean is not the batch's loss: in value, or in gradient, which a head of zeros needs."""
    head = map_tensors(lambda each: widen(each.detach()).requires_grad_(each.is_floating_point()), entry.node.value)
    leaves = [each for each in tensors_in(head) if each.requires_grad]
    entry = replace(entry, node=replace(entry.node, value=head))

    def gradient(loss: Tensor) -> Tensor:
        if not (leaves and loss.requires_grad):
            return loss.new_zeros(1)
        found = torch.autograd.grad(loss, leaves, materialize_grads=True, retain_graph=True)
        return torch.cat([each.flatten() for each in found])

    with preserved(entry.term, weights=False), this_rank_only():
        apart = torch.stack([entry.score_on(*sample).loss for sample in entry.samples()])
        ours, apart = gradient(apart.mean()), apart.detach()
        try:
            together = entry.score().loss
        except SupervisionError:
            return False  # it is written for one sample
        theirs = gradient(together)
    largest = torch.maximum(together.abs(), apart.abs().max())
    has_its_value = (together - apart.mean()).abs() <= 1e-4 * largest
    return bool(together.isfinite() and (not has_its_value or (ours - theirs).norm() > 1e-2 * theirs.norm()))
