"""The criterion: outputs, to named heads, to a target and a loss for each, to one scalar."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from ._combine import Combiner
from ._errors import NotYetKnown, SupervisionError, describe, listing
from ._head import Head, Scored, score_all
from ._nested import tensors_in
from ._patterns import as_patterns
from ._ranks import from_every_rank, ranks_agree, world_size
from ._selection import Layout, Selection
from ._targets import Targets
from ._term import Term
from ._tree import Node, walk
from ._weights import Weight, as_weight, weight_at


@dataclass(eq=False)
class Breakdown:
    """One step's loss, head by head.

    Attributes:
        total: The scalar to call ``backward`` on.
        losses: Each head's unweighted loss. A head of weight 0 has none.
        weights: Each head's weight in effect: a float, or a scalar tensor under ``combine``.
        parts: What the losses returned for logging, as ``"<head>/<name>"``.
    """

    total: Tensor
    losses: dict[str, Tensor]
    weights: dict[str, float | Tensor]
    parts: dict[str, Tensor]
    _heads: list[Head] = field(repr=False)
    _selection: Selection = field(repr=False)


@dataclass
class Hooks:
    """Where callbacks join a step, however the criterion is called. Copies start without them."""

    score: Callable[[list[Head]], dict[str, Scored]] | None = None  # in training, in place of score_all
    after: list[Callable[[Breakdown], None]] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hooks, ()


class DeepSupervisionLoss(nn.Module):
    """Scores every head of a nested output against its own rescaled target: ``Σ weight · loss``.

    Args:
        loss_or_terms: A loss ``(head, target) -> scalar``, a :class:`Term`, or a list of terms.
        main: A pattern with one match: the model's answer. By default the finest head.
        combine: A module from the vector of weighted losses to the scalar, in place of their sum in training.
        side_weight: A factor on every head but ``main`` and the finest of each other target: a number, or a
            callable of progress. 0 turns deep supervision off.
        **term_options: With a single loss, the arguments of its :class:`Term`.

    Attributes:
        progress: How far training is, from 0 to 1, for weights that move. The LightningModule sets it.

    >>> criterion = DeepSupervisionLoss(nn.L1Loss(), weights="halving")
    >>> outputs = [torch.zeros(1, 1, 8, 8), torch.zeros(1, 1, 4, 4)]
    >>> criterion(outputs, torch.ones(1, 1, 8, 8))
    tensor(1.5000)
    """

    def __init__(
        self,
        loss_or_terms: Callable[..., Any] | Term | Sequence[Term],
        *,
        main: str | int | None = None,
        combine: nn.Module | None = None,
        side_weight: Weight = 1.0,
        **term_options: Any,
    ) -> None:
        super().__init__()
        if combine is not None and not isinstance(combine, nn.Module):
            raise SupervisionError(f"combine must be an nn.Module, but got {describe(combine)}.")
        if main is not None and not isinstance(main, str | int):
            raise SupervisionError(f"main must be one pattern, such as '-1' or 'fuse', but got {main!r}.")
        self.terms = nn.ModuleList(_as_terms(loss_or_terms, term_options))
        self.combine = combine
        self.progress = 0.0
        self._main = None if main is None else as_patterns(main, "main")[0]
        self.side_weight = side_weight
        self._combiner = None if combine is None else Combiner(combine)
        self._seen = Layout()
        self._hooks = Hooks()
        self._warned: set[str] = set()

    def forward(self, outputs: Any, targets: Any = None) -> Tensor:
        return self.breakdown(outputs, targets).total

    def breakdown(self, outputs: Any, targets: Any = None) -> Breakdown:
        """The total together with each head's loss and weight."""
        if torch.compiler.is_compiling():
            # Bookkeeping gains nothing from tracing, and moving weights would recompile it at every step.
            return cast(Breakdown, torch.compiler.disable(self._breakdown)(outputs, targets))
        return self._breakdown(outputs, targets)

    @property
    def side_weight(self) -> Weight:
        return self._side_weight

    @side_weight.setter
    def side_weight(self, weight: Weight) -> None:
        self._side_weight = as_weight(weight)

    @property
    def _terms(self) -> list[Term]:
        return cast(list[Term], list(self.terms))

    @property
    def _anneals(self) -> bool:
        return callable(self._side_weight) or any(term._weights.anneals for term in self._terms)

    def _breakdown(self, outputs: Any, targets: Any) -> Breakdown:
        nodes = walk(outputs)
        tensors = [node.value for node in nodes if isinstance(node.value, Tensor)]
        training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        together = training and world_size() > 1
        with _without_autocast(tensors[0].device.type if tensors else "cpu"):
            plan = self._agreed_plan if together else self._plan
            selection, heads = plan(nodes, Targets(outputs, targets, training=training), training)
            score = (training and self._hooks.score) or score_all
            # Losses may sum over ranks, so all take the heads in one order, whatever their dicts' orders.
            queue = sorted(heads, key=lambda head: head.name) if together else heads
            scored = score([head for head in queue if head.weight])
            result = self._add_up(selection, heads, scored, tensors[0])
            for hook in tuple(self._hooks.after):
                hook(result)
        return result

    def _select(self, outputs: Any, inputs: Any) -> Selection:
        """The heads of an eval-mode output. Without targets, a stack shows by having more axes than the input."""
        ndim = max((tensor.ndim for tensor in tensors_in(inputs)), default=0)
        return Selection(
            walk(outputs),
            self._terms,
            self._main,
            training=False,
            seen=self._seen,
            looks_single=lambda _, tensor: tensor.ndim <= ndim,
        )

    def _plan(self, nodes: list[Node], targets: Targets, training: bool) -> tuple[Selection, list[Head]]:
        selection = Selection(
            nodes,
            self._terms,
            self._main,
            training=training,
            seen=self._seen,
            looks_single=targets.fits_unstacked,
        )
        progress = self.progress if training else 0.0
        heads: dict[str, Head] = {}
        for index, (term, chosen) in enumerate(zip(selection.terms, selection.by_term, strict=True)):
            for node, weight in zip(chosen, _weights(selection, index, progress), strict=True):
                name = term._prefix + node.name
                if name in heads:
                    raise SupervisionError(
                        f"Two entries are both named {name!r}. Give each of their terms its own name=."
                    )
                heads[name] = Head(name, node, term, weight, targets)
        if self._side_weight != 1:
            main, factor = selection.answers(), weight_at(self._side_weight, progress)
            for head in heads.values():
                head.weight *= 1 if head.node.name in main else factor
        if not any(head.weight for head in heads.values()) and not self._anneals:
            raise SupervisionError(f"Every head has weight 0 ({listing(heads)}). Give one a positive weight.")
        if training:
            self._seen = selection.layout()
        return selection, list(heads.values())

    def _agreed_plan(self, nodes: list[Node], targets: Targets, training: bool) -> tuple[Selection, list[Head]]:
        """Plan, and raise on every rank unless all will score the same heads: else some would wait for ever."""
        failure = None
        try:
            plan = self._plan(nodes, targets, training)
            view = ", ".join(sorted(repr(h.name) + ("" if h.weight else " (weight 0)") for h in plan[1]))
        except SupervisionError as error:
            failure, view = error, str(error)
        if not ranks_agree(view):
            views = "".join(f"\n  rank {rank}: {text}" for rank, text in enumerate(from_every_rank(view)))
            raise SupervisionError(
                f"The ranks came with different heads. Return the same heads on every rank in a step.{views}"
            )
        if failure is not None:
            raise failure
        return plan

    def _add_up(self, selection: Selection, heads: list[Head], scored: dict[str, Scored], like: Tensor) -> Breakdown:
        active = [head for head in heads if head.weight]
        losses = {head.name: scored[head.name][0] for head in active}
        parts = {f"{head.name}/{key}": part for head in active for key, part in scored[head.name][1].items()}
        weights: dict[str, float | Tensor] = {head.name: head.weight for head in heads}
        if self._combiner is not None and selection.training and active:
            weighted = {head.name: losses[head.name] * head.weight for head in active}
            total, slopes = self._combiner(list(weights), weighted)
            weights.update({head.name: slopes[head.name] * head.weight for head in active})
        else:
            total = like.new_zeros((), dtype=torch.float32).as_subclass(Tensor)
            for head in active:
                total = total.add(losses[head.name], alpha=head.weight)
        for head in heads if selection.training else ():
            connected = head.has_gradient()
            if head.weight and not (connected and losses[head.name].requires_grad):
                self._warn_once(head.name, "its loss" if connected else "it")
            if connected and not (head.weight and losses[head.name].requires_grad):
                total = total + head.anchor()
        return Breakdown(total, losses, weights, parts, heads, selection)

    def _warn_once(self, name: str, what: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            warnings.warn(
                f"Head {name!r} is supervised, but {what} carries no gradient, so nothing learns from it. "
                "Look for a detach(), no_grad or NumPy step, or exclude the head.",
                stacklevel=2,
            )


def _as_terms(given: Any, options: dict[str, Any]) -> list[Term]:
    if not isinstance(given, Term | Sequence | nn.ModuleList):
        known = [*inspect.signature(Term).parameters][1:]
        if unknown := options.keys() - known:
            raise TypeError(f"DeepSupervisionLoss has no argument {listing(unknown)}. A term takes {listing(known)}.")
        return [Term(given, **options)]
    terms: list[Any] = [given] if isinstance(given, Term) else list(given)
    if not terms or not all(isinstance(term, Term) for term in terms):
        raise SupervisionError(f"Give one loss, or a list of Term(loss, heads=...), but got {given!r}.")
    if options:
        raise SupervisionError(f"{listing(options)} can't go beside a list of terms. Move it into each Term.")
    return terms


def _without_autocast(device: str) -> AbstractContextManager[Any]:
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


def _weights(selection: Selection, index: int, progress: float) -> list[float]:
    nodes, weights = selection.by_term[index], selection.terms[index]._weights
    if not nodes:
        return []
    if not selection.training and weights.lacks(nodes):
        if (positions := selection.positions(index)) is not None:
            return weights.at(positions, progress)
        try:
            return weights.of(nodes, progress, strict=False)
        except SupervisionError as error:
            raise NotYetKnown(str(error)) from None
    values = weights.of(nodes, progress, strict=selection.training)
    if (
        weights.preset is not None
        and not values[-1]
        and selection.main is not None
        and selection.main.name == nodes[-1].name
    ):
        raise SupervisionError(
            f"weights={weights.preset!r} gives the main head {nodes[-1].name!r} weight 0, as it comes last. "
            "Return the main head first, or use weights='halving'."
        )
    return values
