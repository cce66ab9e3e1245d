"""Deferred linear layers under cross-entropy or ``Distill``, some rows at a time, so that no logits are held whole.

The backward pass would need the logits again. To spare that product, the gradient of the step's weighted sum is taken
during the forward pass, with one buffer for a weight that heads share, and the backward pass only scales it. Whatever
else goes backward, such as one head's loss or a second pass, makes the logits anew.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import keeps_graph
from .._errors import SupervisionError
from .._nested import bare
from .._ranks import sum_over_ranks, world_size
from .._sample_scores import SampleScores
from .._traits import Traits
from ..deferred._call import Projection
from ..deferred._head import Deferred, call_of
from ._entry import Entry, HeadLoss
from ._rows import CrossEntropyRows, DistillRows, Logits, RowLoss

_FEWEST_ROWS = 128  # with fewer, a matrix product waits for memory
_FEWEST_LOGITS = 1 << 22

Gradients = dict[Tensor, Tensor]


@dataclass(eq=False)
class Projected:
    """A loss ``Σ weights · row losses / Σ counts``, over the ``N`` rows of a projection.

    Attributes:
        make_loss: Called for each pass, so that a teacher's buffer lives no longer.
        rows: Those whose weight is not 0.
    """

    projection: Projection
    make_loss: Callable[[], RowLoss]
    rows: Tensor
    weights: Tensor
    counts: Tensor
    is_sum: bool = False

    @property
    def trained(self) -> list[Tensor]:
        return list(dict.fromkeys(t for t in self.projection[:3] if t is not None and t.requires_grad))

    def run(self, factor: Tensor | None, gradients: Gradients) -> Tensor:
        """The rows' weighted losses. ``factor`` times the gradient of their sum is added to ``gradients``."""
        x, weight, bias, _ = self.projection
        for tensor in self.trained if factor is not None else ():
            if tensor not in gradients:
                gradients[tensor] = self.weights.new_zeros(tensor.shape)
        logits, loss, losses = Logits(self.projection), self.make_loss(), torch.zeros_like(self.weights)
        assert logits.weight is not None
        # Rows in proportion to the width keep the logits at a third of the weight's size.
        at_once = max(_FEWEST_ROWS, weight.shape[1] // 3, _FEWEST_LOGITS // len(weight))
        for rows in self.rows.split(at_once) if len(self.rows) else ():
            weights = self.weights.index_select(0, rows)
            values, slopes = loss(logits.of(rows), rows, None if factor is None else weights * factor)
            losses.index_copy_(0, rows, values * weights)
            if slopes is None:
                continue
            if bias is not None and bias.requires_grad:
                gradients[bias] += slopes.sum(0)
            slopes = slopes.to(logits.x.dtype)
            if x.requires_grad:
                gradients[x].flatten(0, -2).index_add_(0, rows, (slopes @ logits.weight).to(losses.dtype))
            if weight.requires_grad and slopes.dtype == losses.dtype:
                gradients[weight].addmm_(slopes.T, logits.x.index_select(0, rows))
            elif weight.requires_grad:
                gradients[weight] += slopes.T @ logits.x.index_select(0, rows)
        return losses


def _as_projected(entry: Entry) -> Projected | None:
    """``None`` for all else, and for arguments that the loss would refuse, so that it does."""
    head, spec, traits = entry.node.value, entry.spec, Traits(entry.term.loss)
    projection = call_of(head).projection() if isinstance(head, Deferred) else None
    if projection is None or spec.per_sample or len(projection.weight) < 2:
        return None
    if projection.x.ndim > 2 and spec.class_dim != -1:
        return None
    return _distilled(entry, projection, traits) if traits.temperature else _labelled(entry, projection, traits)


def _labelled(entry: Entry, projection: Projection, traits: Traits) -> Projected | None:
    options = traits.cross_entropy_options()
    if options is None:
        return None
    prepared, (x, weight, *_), class_weight = entry.prepared(), projection, options["weight"]
    labels, weights = prepared.target, _row_weights(prepared.mask, projection)
    if weights is None or (labels.dtype, labels.shape, labels.device) != (torch.long, x.shape[:-1], x.device):
        return None
    if class_weight is not None and (class_weight.requires_grad or class_weight.shape != weight.shape[:1]):
        return None
    labels = bare(labels).flatten()
    counts, weights = weights * traits.label_weights(labels), weights * (labels != options["ignore_index"])
    make_loss = partial(CrossEntropyRows, labels, class_weight, options["label_smoothing"])
    return Projected(projection, make_loss, weights.nonzero()[:, 0], weights, counts, traits.sums)


def _distilled(entry: Entry, projection: Projection, traits: Traits) -> Projected | None:
    spec, targets, temperature = entry.spec, entry.targets, traits.temperature
    if spec.teacher is None or callable(spec.rescale) or temperature is None:
        return None
    (teacher,) = targets.teachers(spec.target)
    weights = _row_weights(None if spec.mask is None else targets.choose(spec.mask, "mask"), projection)
    if weights is None or teacher.shape != entry.node.value.shape:
        return None
    source = call_of(teacher).projection() if isinstance(teacher, Deferred) else None
    rows = torch.arange(len(weights), device=weights.device) if spec.mask is None else weights.nonzero()[:, 0]
    logits = partial(Logits, source or targets.choose(spec.target))
    return Projected(projection, lambda: DistillRows(logits(), temperature), rows, weights, weights)


def _row_weights(mask: Any, projection: Projection) -> Tensor | None:
    """``None`` for a mask that has not one value for each row."""
    x, dtype = projection.x, torch.promote_types(projection.dtype, torch.float32)
    if mask is None:
        return x.new_ones(x.shape[:-1].numel(), dtype=dtype)
    fits = isinstance(mask, Tensor) and (mask.shape, mask.device) == (x.shape[:-1], x.device) and not mask.requires_grad
    return bare(mask).flatten().to(dtype) if fits else None


def score_projected(entries: Sequence[Entry], *, summed: bool) -> tuple[dict[str, HeadLoss], Gradients]:
    """The scores of the entries that can take this way; if ``summed``, also the gradient of their weighted sum."""
    if not (found := {e: head for e in entries if e.targets.has_deferred and (head := _as_projected(e))}):
        return {}, {}
    heads, training = found.values(), entries[0].targets.training
    counts = torch.stack([head.counts.sum() for head in heads])
    ranks, counts = (world_size(), sum_over_ranks(counts)) if training else (1, counts)
    # A float16 gradient would underflow before the GradScaler's factor has come.
    is_early = summed and training and all(head.projection.dtype != torch.float16 for head in heads)
    scores, gradients = {}, Gradients()
    for (entry, head), count in zip(found.items(), counts, strict=True):
        factor = torch.full_like(count, ranks) if head.is_sum else ranks / count.masked_fill(count == 0, torch.inf)
        with torch.no_grad(), entry.explained(entry.node.value):
            losses = head.run(factor * entry.weight if is_early else None, gradients)
        loss = _Recomputed.apply(losses.sum() * factor, factor, head, *head.trained)
        total, count = (each.view(len(head.projection.x), -1).sum(1) for each in (losses, head.counts))
        scores[entry.name] = HeadLoss(loss, {}, partial(SampleScores.of_pixels, total, count, head.is_sum))
    return scores, gradients


def with_gradients(total: Tensor, gradients: Gradients) -> Tensor:
    """``total``, whose first backward takes these gradients and not the way through its own graph."""
    known: Tensor = _Known.apply(total, list(gradients.values()), *gradients)
    return known


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, factor: Tensor, head: Projected, *trained: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(factor, *trained)  # so that autograd notices a change in place
        ctx.head = head
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        head, gradients = ctx.head, Gradients()
        if head is None:
            raise RuntimeError("Trying to backward through the graph a second time. Pass retain_graph=True at first.")
        ctx.head = head if keeps_graph() else None  # or a loss that is kept would keep its inputs and its teacher
        if gradient is not None:
            if torch.is_grad_enabled():
                raise SupervisionError(
                    "A deferred linear layer is scored some rows at a time, which has no second derivative. "
                    "Return its tensor, and no Deferred."
                )
            with torch.autocast(gradient.device.type, enabled=False):
                head.run(ctx.saved_tensors[0] * gradient, gradients)
        return None, None, None, *map(gradients.get, head.trained)


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, gradients: list[Tensor], *trained: Tensor) -> Tensor:
        ctx.gradients, ctx.count = gradients, len(trained)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # scaled in place, they become the parameters' own
        if gradients is None or torch.is_grad_enabled():
            return gradient, None, *[None] * ctx.count
        return None, None, *(each.mul_(gradient) for each in gradients)
