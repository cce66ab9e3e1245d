"""Each sample's own loss in a step that has been scored, without a trace on that step."""

import torch
from torch import Tensor

from ..._preserve import preserved
from ...supervision._engine import Step
from ...supervision._errors import SupervisionError
from ...supervision._ranks import this_rank_only
from ...supervision.scoring._entry import Entry, HeadLoss


@torch.no_grad()
def losses_by_sample(step: Step) -> tuple[Tensor, dict[str, Tensor]]:
    """The main head's loss, and that of each entry with labels, all ``(B,)``. A teacher says nothing about labels."""
    entries = [entry for entry in step.plan.entries if entry.name in step.scores and not entry.is_teacher()]
    entries = [entry for entry in entries if not entry.spec.takes_losses]
    if not (main := [entry for entry in step.plan.main_entries() if entry in entries]):
        raise SupervisionError(
            "Samples are ranked by the main head's loss on their labels, and it has none, or only a precomputed one "
            "for the whole batch. Set main= to a head that the criterion scores."
        )
    losses = {entry.name: _by_sample(entry, step.scores[entry.name]).float() for entry in entries}
    return losses[main[0].name] if len(main) == 1 else sum(losses[e.name] * e.weight for e in main), losses  # type: ignore[return-value]


def _by_sample(entry: Entry, score: HeadLoss) -> Tensor:
    if score.by_sample is not None:
        return score.by_sample().alone().detach()
    with preserved(entry.term, weights=False), this_rank_only():
        return torch.stack([entry.score_on(*sample).loss for sample in entry.samples()])
