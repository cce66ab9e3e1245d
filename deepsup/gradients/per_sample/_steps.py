"""Per-sample backward and clipping, for as long as a criterion is watched. The callback and the context share it."""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..._autograd_nodes import GraphNode, nodes_below
from ..._torch_private import after_backward, allow_second_backward, running_backward, version_of
from ...supervision._criterion import DeepSupervisionLoss, engine_of
from ...supervision._engine import Step
from ...supervision._errors import SupervisionError, listing
from ...supervision._ranks import is_first_rank
from ...supervision.scoring._entry import Entry, HeadLoss
from .._graph import Graph, is_multiple_of, refuse_hidden
from ._losses import MeanOver, refuse_joint_losses, sample_losses, weighted
from ._norms import SampleNorms

# A loop may make a new SampleGradients at every step, so this is kept by model.
_warned_of_slow: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


@dataclass(frozen=True)
class Options:
    """The arguments that ``SampleGradients`` and ``PerSampleBackward`` share. ``who`` is the name for messages."""

    who: str
    norms: bool
    max_norm: float | None
    mean_over: MeanOver

    def __post_init__(self) -> None:
        if not isinstance(self.norms, bool):
            raise ValueError(f"norms must be True or False, but is {self.norms!r}. To clip, pass max_norm=.")
        if self.max_norm is not None and not 0 < self.max_norm < math.inf:
            raise ValueError(f"max_norm must be a positive number or None, but is {self.max_norm!r}.")
        if self.mean_over not in (None, "sample", "batch"):
            raise ValueError(f"mean_over must be 'batch' or 'sample', but is {self.mean_over!r}.")

    @property
    def wants_norms(self) -> bool:
        return self.norms or self.max_norm is not None


@dataclass(eq=False)
class _Batch:
    """One call of the criterion, from its scoring to its backward.

    It lives as long as its graph, whose hook holds it, so a batch that is skipped leaves nothing behind.

    Attributes:
        heads: The nodes of the heads' own losses, from which a loss can go round the total.
        measured: Empty until its backward has come. The heads' hooks hold this, and not the batch.
        is_late: The watching has ended before its backward.
        factors: What clips each sample, in every backward once the norms are known.
    """

    losses: Tensor
    heads: set[GraphNode]
    measured: list[bool]
    is_expected: bool = False
    is_whole_loss: bool = False
    is_late: bool = False
    factors: Tensor | None = None


class PerSampleSteps:
    """Scores a criterion's training steps sample by sample, and takes the norms when their backward comes.

    The norms are taken from within that backward, at the vector of the samples' losses. The gradient that arrives
    there has whatever factor a GradScaler or an accumulating loop put on the loss, so probes overflow and underflow
    just as the step does.

    Args:
        any_backward: Join the first backward through the total. Else only one that :meth:`expect` announces.
    """

    def __init__(
        self, model: nn.Module, criterion: DeepSupervisionLoss, options: Options, *, any_backward: bool
    ) -> None:
        self.losses: Tensor | None = None
        self.grad_norms: Tensor | None = None
        self._model, self._criterion, self._options, self._any_backward = model, criterion, options, any_backward
        self._norms = SampleNorms(model, criterion, options.who) if options.wants_norms else None
        self.batches_scored, self.has_measured = 0, False
        self._waiting: WeakSet[_Batch] = WeakSet()
        self._last: _Batch | None = None
        self._last_total: GradientEdge | None = None
        self._unmeasured = 0  # calls since the last backward
        self._measured_in: int | None = None
        self._during_backward = ExitStack()
        refuse_joint_losses(criterion, options.who)
        if self._norms is not None:
            allow_second_backward()

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    @contextmanager
    def watching(self) -> Iterator[None]:
        engine = engine_of(self._criterion)
        with ExitStack() as stack:
            stack.enter_context(engine.scoring_with(self._score, self._score_trial))
            stack.enter_context(engine.listening(self._note_total))
            stack.callback(self._forget)
            yield

    def expect(self, loss: Tensor, scale: Tensor | float = 1.0) -> None:
        """The step's backward is about to start from ``loss``, which a GradScaler has multiplied by ``scale``."""
        last, total = self._last, self._last_total
        if last is not None and total is not None and is_multiple_of(loss, total.node):
            last.is_expected = last.is_whole_loss = True
            return
        graph = set(nodes_below(loss.grad_fn) if self._waiting else ())
        batches = [batch for batch in self._waiting if batch.losses.grad_fn in graph]
        for batch in batches:
            batch.is_expected = True
        if batches or last is None or total is None:
            return
        if self._options.max_norm is not None or (self._unmeasured > 1 and last.heads.isdisjoint(graph)):
            raise SupervisionError(
                "Per-sample norms and max_norm go by the criterion's total, but the step's loss is not made from it. "
                "Send criterion(...) or breakdown.total backward, and give the criterion the weights."
            )
        # Made from the heads' losses, perhaps. No backward will come to the vector, so it gets one of its own.
        last.is_expected = True
        torch.autograd.grad(total, last.losses, loss.new_ones(()) * scale, retain_graph=True)

    def _score_trial(self, entries: list[Entry]) -> tuple[dict[str, HeadLoss], None]:
        scored = [entry for entry in entries if entry.weight]
        return sample_losses(scored, self._options.mean_over).scores if scored else {}, None

    def _score(self, entries: list[Entry]) -> tuple[dict[str, HeadLoss], Tensor | None]:
        entries = [entry for entry in entries if entry.weight]
        if not entries:
            return {}, None
        shares, scores, mean_size = sample_losses(entries, self._options.mean_over)
        losses = torch.stack([weighted(shares[entry.name], entry.weight) for entry in entries]).sum(0) * mean_size
        self.losses, self.grad_norms, self.batches_scored = losses.detach(), None, self.batches_scored + 1
        if self._norms is None or not losses.requires_grad:
            return scores, None
        heads = {s.loss.grad_fn for s in scores.values() if s.loss.grad_fn}
        self._unmeasured += 1
        self._last, self._last_total = _Batch(losses, heads, []), None
        for head in heads if self._any_backward and self._options.max_norm is not None else ():
            head.register_prehook(partial(self._on_head, self._last.measured))
        self._waiting.add(self._last)
        hooked = losses.clone()  # probes start below it, and the batch does not hold its own hook
        hooked.register_hook(partial(self._on_gradient, self._last))
        return scores, hooked.sum() / mean_size

    def _note_total(self, step: Step) -> None:
        if step.plan.training and self._last is not None and self._last_total is None:
            self._last_total = get_gradient_edge(step.breakdown.total)  # a training step may change it in place

    def _on_gradient(self, batch: _Batch, gradient: Tensor) -> Tensor:
        if batch.is_late and self._options.max_norm is not None:
            raise SupervisionError(
                f"This backward comes after {self._options.who} has ended, so max_norm can't clip it. "
                "Send the loss backward inside the block, or the step, that made it."
            )
        if batch in self._waiting and (batch.is_expected or self._any_backward):
            if self._measured_in == running_backward():
                raise SupervisionError(
                    "Per-sample norms need the whole loss from one call of the criterion, but this backward has "
                    "several. Use several Terms in one call, or send each call backward by itself."
                )
            self._waiting.remove(batch)
            batch.measured.append(True)
            self._unmeasured = 0
            self._measured_in, self.has_measured, self.losses = running_backward(), True, batch.losses.detach()
            if batch is self._last:
                self._last = self._last_total = None
            self._measure(batch, gradient)
        return gradient if batch.factors is None else gradient * batch.factors

    def _measure(self, batch: _Batch, gradient: Tensor) -> None:
        assert self._norms is not None
        losses, graph, max_norm = batch.losses, Graph(batch.losses.grad_fn), self._options.max_norm
        self._during_backward.enter_context(refuse_hidden(self._model, graph.nodes, self._options.who))
        after_backward(self._during_backward.close)
        if max_norm is None and batch.is_whole_loss:
            publish = partial(setattr, self, "grad_norms")
            self._during_backward.enter_context(self._norms.on_the_way(losses, graph, gradient, publish))
        else:
            self.grad_norms = norms = self._norms.of(losses, graph, gradient)
            if max_norm is not None:
                # An overflow must reach the GradScaler: a factor of 0 would hide it, and 1 would skip the clipping.
                batch.factors = torch.where(norms.isfinite(), (max_norm / norms).clamp(max=1), torch.nan)
        self._warn_of_slow(self._norms.slow if len(losses) > 1 else [])

    def _on_head(self, measured: list[bool], gradients: Any) -> None:
        """A backward has come to a head's own loss. If it only probes, or passes the total too, all is well."""
        before = self._state_of_gradients()

        def check() -> None:
            if not measured and self._state_of_gradients() != before:
                raise SupervisionError(
                    "A backward went through the heads' own losses and not through the criterion's total, so max_norm "
                    "did not clip it. Send criterion(...) or breakdown.total backward, and give it the weights."
                )

        after_backward(check)

    def _state_of_gradients(self) -> list[int | None]:
        return [None if p.grad is None else version_of(p.grad) for p in self._model.parameters()]

    def _warn_of_slow(self, names: list[str]) -> None:
        if names and is_first_rank() and self._model not in _warned_of_slow:
            _warned_of_slow[self._model] = True
            warnings.warn(
                f"{self._options.who} takes a backward pass per sample, exact but slow, for {listing(names[-3:])}"
                f"{f' and {len(names) - 3} more' * (len(names) > 3)}. Their operations have no rule, or a later one "
                "mixes the samples, as train-mode BatchNorm does and GroupNorm does not.",
                stacklevel=1,
            )

    def _forget(self) -> None:
        for batch in self._waiting:
            batch.is_late = True
        self._waiting.clear()
        self._last = self._last_total = None
        self._during_backward.close()
