"""Zeros that tie heads without a loss to the total, so that DDP sees their parameters used."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._nested import deferred_in, tensors_in, widen
from ..deferred._head import call_of
from ..deferred._history import DeferredHistory
from ._entry import Entry


def anchor(idle: Sequence[Entry], active: Sequence[Entry], history: DeferredHistory) -> Tensor | None:
    """A zero that depends on the idle heads and their losses, whatever they hold.

    No deferred head is computed, except once under DDP if its function is no module, to find its parameters.
    """
    tensors: dict[Tensor, None] = {}
    for entry in filter(Entry.has_gradient, idle):
        tensors |= dict.fromkeys([*tensors_in(entry.node.value), *entry.term.parameters()])
        for place, call in enumerate(map(call_of, deferred_in(entry.node.value))):
            tensors |= dict.fromkeys([*call.tensors, *history.parameters(f"{entry.name}/{place}", call)])
    # Each anchor costs a gradient of zeros, and a weight that heads share may be the largest of all.
    calls = [call_of(head) for entry in active if entry.targets.has_deferred for head in deferred_in(entry.node.value)]
    used = {tensor for call in calls if (projection := call.projection()) for tensor in projection[:3]}
    zeros = [widen(tensor[None][:0].sum().real) for tensor in tensors if tensor.requires_grad and tensor not in used]
    return torch.stack(zeros).sum() if zeros else None
