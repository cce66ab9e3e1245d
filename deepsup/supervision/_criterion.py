"""The criterion: outputs, to named heads, to a target and a loss for each, to one scalar."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._read_only import read_only
from ._combine import Combiner
from ._engine import Breakdown, Engine, Step
from ._errors import SupervisionError, describe, listing
from ._patterns import as_patterns
from ._term import OPTIONS, Term, TermSpec, spec_of
from ._weights import Weight, as_weight


class DeepSupervisionLoss(nn.Module):
    """Scores every head of a nested output against its own rescaled target: ``Σ weight · loss``.

    Args:
        loss_or_terms: A loss ``(head, target) -> scalar``, a :class:`Term`, or a list of terms.
        main: A pattern with one match: the main head, which metrics and predictions use. By default the head
            named ``main``, or the finest.
        combine: A module from the vector of weighted losses to the scalar, in place of their sum in training.
        side_weight: A factor on every head but ``main`` and the finest of each other task: a number, or a
            callable of progress. 0 turns deep supervision off.
        side_share: Before that factor, scale each task's side heads so that their weights keep their proportions and
            sum to this multiple of its main head's: a number, or a callable of progress.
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
        loss_or_terms: Sequence[Term] | nn.Module | Callable[..., Any],
        *,
        main: str | int | None = None,
        combine: nn.Module | None = None,
        side_weight: Weight = 1.0,
        side_share: Weight | None = None,
        **term_options: Any,
    ) -> None:
        super().__init__()
        if main is not None and not isinstance(main, str | int):
            raise SupervisionError(f"main must be one pattern, such as '-1' or 'fuse', but got {main!r}.")
        _check_options(loss_or_terms, term_options)
        if isinstance(loss_or_terms, Term | Sequence | nn.ModuleList):
            terms = _as_terms(loss_or_terms)
        else:
            terms = [Term(loss_or_terms, **term_options)]  # LightningCLI finds the options by this very call
        self._engine = Engine(None if main is None else as_patterns(main, "main")[0])
        vars(self).update(OPTIONS | term_options, main=main)
        self.terms = nn.ModuleList(terms)
        self.combine = combine
        self.progress = 0.0
        self.side_weight = side_weight
        self.side_share = side_share

    def forward(self, outputs: Any, targets: Any = None) -> Tensor:
        return self.breakdown(outputs, targets).total

    def breakdown(self, outputs: Any, targets: Any = None) -> Breakdown:
        """The total together with each head's loss and weight."""
        if torch.compiler.is_compiling():
            # Bookkeeping gains nothing from tracing, and moving weights would recompile it at every step.
            return cast(Step, torch.compiler.disable(self._engine.step)(self, outputs, targets)).breakdown
        return self._engine.step(self, outputs, targets).breakdown

    @property
    def side_weight(self) -> Weight:
        return self._side_weight

    @side_weight.setter
    def side_weight(self, weight: Weight) -> None:
        self._side_weight = as_weight(weight)

    @property
    def side_share(self) -> Weight | None:
        return self._side_share

    @side_share.setter
    def side_share(self, share: Weight | None) -> None:
        self._side_share = None if share is None else as_weight(share)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss":  # torch would register a module, past any property
            raise AttributeError(f"{type(self).__name__} has no loss= to set. Set terms[0].loss.")
        if name == "combine" and value is not None and not isinstance(value, nn.Module):
            raise SupervisionError(f"combine must be an nn.Module, but got {describe(value)}.")
        super().__setattr__(name, value)
        if name == "combine":  # registered here too, for its state to be in the state dict
            self._combiner = self._engine.combiner = None if value is None else Combiner(value)


read_only(DeepSupervisionLoss, [*OPTIONS, "main"])


def engine_of(criterion: DeepSupervisionLoss) -> Engine:
    """How the rest of the package joins or reads a criterion's steps."""
    return criterion._engine  # noqa: SLF001


def specs_of(criterion: DeepSupervisionLoss) -> list[TermSpec]:
    return [spec_of(cast(Term, term)) for term in criterion.terms]


def tied_parameters(module: nn.Module, criterion: DeepSupervisionLoss) -> set[nn.Parameter]:
    """The criterion's parameters that belong to the module's network too, as an embedding that a loss holds."""
    others = [part for part in module.children() if criterion not in part.modules()]
    outside = {*module.parameters(recurse=False), *(parameter for part in others for parameter in part.parameters())}
    return outside.intersection(criterion.parameters())


def require_criterion(criterion: object) -> None:
    if not isinstance(criterion, DeepSupervisionLoss):
        raise TypeError(f"criterion is {describe(criterion)}. Wrap it: DeepSupervisionLoss(your_loss).")


def _check_options(given: Any, options: dict[str, Any]) -> None:
    if unknown := options.keys() - OPTIONS.keys():
        raise TypeError(f"DeepSupervisionLoss has no argument {listing(unknown)}. A term takes {listing(OPTIONS)}.")
    # LightningCLI passes every option, with its default.
    stated = [name for name, value in options.items() if repr(value) not in (repr(OPTIONS[name]), "[]")]
    if stated and isinstance(given, Term | Sequence | nn.ModuleList):
        raise SupervisionError(f"{listing(stated)} can't go beside a list of terms. Move it into each Term.")


def _as_terms(given: Any) -> list[Term]:
    terms: list[Any] = [given] if isinstance(given, Term) else list(given)
    if not terms or not all(isinstance(term, Term) for term in terms):
        raise SupervisionError(f"Give one loss, or a list of Term(loss, heads=...), but got {given!r}.")
    return terms
