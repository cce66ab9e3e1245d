"""The scores of all entries of a step, each by the way that suits its head."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from torch import Tensor

from .._nested import deferred_in
from .._ranks import this_rank_only, world_size
from .._sample_scores import losses_over_ranks
from .._traits import Stages
from ._entry import Entry, HeadLoss, staged_loss
from ._projected import score_projected, with_gradients
from ._recomputed import score_recomputed
from ._targets import PreparedTarget


def score_step(entries: Sequence[Entry], *, summed: bool) -> tuple[dict[str, HeadLoss], Tensor | None]:
    """Each entry's score; and if they are ``summed`` and that is quicker here, their weighted sum."""
    scores, gradients = score_projected([entry for entry in entries if not entry.is_local], summed=summed)
    projected, others = ([entry for entry in entries if (entry.name in scores) == side] for side in (True, False))
    scores |= score_entries([entry for entry in others if not entry.is_local])
    if local := [entry for entry in others if entry.is_local]:
        with this_rank_only():
            scores |= score_step([replace(entry, is_local=False) for entry in local], summed=False)[0]
    if not gradients:
        return scores, None
    losses = {name: score.loss for name, score in scores.items()}
    total = with_gradients(weighted_sum(projected, losses), gradients)
    return scores, total + weighted_sum(others, losses) if others else total


def score_entries(entries: Sequence[Entry]) -> dict[str, HeadLoss]:
    """Each entry's score. Our losses do the small sums of a term's heads together, and exchange them at once."""
    scores: dict[str, HeadLoss] = {}
    groups: dict[Hashable, list[tuple[Entry, PreparedTarget, Stages]]] = defaultdict(list)
    for entry in entries:
        if entry.targets.has_deferred and deferred_in(entry.node.value):
            scores[entry.name] = score_recomputed(entry)
            continue
        if entry.spec.per_sample:
            scores[entry.name] = entry.score()
            continue
        head, prepared = entry.node.value, entry.prepared()
        stages = None if prepared.aligns_corners else entry.stages(head, prepared)
        # Given targets may differ in their number of samples on some ranks only, which would then group differently.
        if stages is None or (prepared.mode == "given" and world_size() > 1):
            scores[entry.name] = entry.score_on(head, prepared)
        else:
            groups[entry.spec, stages.group(head)].append((entry, prepared, stages))
    for group in groups.values():
        scored = group[0][2].together([(stages, entry.node.value) for entry, _, stages in group])
        for (entry, prepared, _), result in zip(group, scored, strict=True):
            scores[entry.name] = staged_loss(prepared, *result)
    if world_size() > 1 and entries and entries[0].targets.training:
        scores |= _over_ranks({entry.name: scores[entry.name] for entry in entries})
    return scores


def weighted_sum(entries: Sequence[Entry], losses: dict[str, Tensor]) -> Tensor:
    """Always a new tensor, which a training step may change in place."""
    first, *others = entries
    total = losses[first.name]
    if first.weight != 1:
        total = total * first.weight
    elif not others:
        total = total.clone()
    for entry in others:
        total = total.add(losses[entry.name], alpha=entry.weight)
    return total


def _over_ranks(scores: dict[str, HeadLoss]) -> dict[str, HeadLoss]:
    """The losses that are normalised over this rank alone, now over all, in one exchange."""
    local = {name: score.by_sample() for name, score in scores.items() if score.needs_other_ranks and score.by_sample}
    losses = zip(local, losses_over_ranks(list(local.values())), strict=True)
    return {name: scores[name]._replace(loss=loss, needs_other_ranks=False) for name, loss in losses}
