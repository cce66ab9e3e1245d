"""A deferred head and its loss, computed once for the score and once more in the backward pass."""

from contextvars import copy_context

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ..._preserve import Repeatable
from ..._torch_private import assert_on_device
from .._errors import SupervisionError
from .._ranks import exchanges_kept
from ._entry import Entry, HeadLoss

_ROUNDING = 1e-2  # a GPU may sum in another order, in half precision


def score_recomputed(entry: Entry) -> HeadLoss:
    """Nothing of the head's size outlives this call."""
    if not entry.targets.training:
        return entry.score()
    repeatable, context = Repeatable(entry.term), copy_context()
    exchanges: list[Tensor] = []
    losses: list[Tensor] = []

    def score() -> HeadLoss:
        computed = entry.computed()
        with repeatable.run(), exchanges_kept(exchanges):
            found = computed.score()
        losses.append(found.loss.detach())
        if len(losses) > 1:
            _require_same(entry.name, losses[0], losses.pop())
        return found

    with set_checkpoint_early_stop(False):
        # Autograd's threads would not see this one's context, which says whether the ranks take part.
        found: HeadLoss = checkpoint(context.run, score, use_reentrant=False, preserve_rng_state=False)
    return found


def _require_same(name: str, first: Tensor, again: Tensor) -> None:
    is_same = torch.isclose(again, first, rtol=_ROUNDING, atol=1e-6, equal_nan=True)
    message = (
        f"Head {name!r} has another loss when it is computed again for the backward pass, so its function or its loss "
        "keeps state outside its buffers. Return the tensor, and no Deferred."
    )
    if not is_same.is_cpu:
        assert_on_device(is_same, message)
    elif not is_same:
        raise SupervisionError(message)
