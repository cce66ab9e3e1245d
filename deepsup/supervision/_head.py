"""One term on one head: its target, and its loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._errors import SupervisionError, describe
from ._nested import map_tensors, split_head, split_target, tensors_in
from ._ranks import this_rank_only
from ._rescale import resize
from ._targets import Fit, Targets, widen
from ._term import Term, loss_name
from ._tree import Node

Scored = tuple[Tensor, Mapping[str, Tensor]]
"""A loss and its parts, which are only logged."""


@dataclass(slots=True, eq=False)
class Head:
    """An entry of the breakdown. Its target is made on first use, so that weight 0 costs nothing."""

    name: str
    node: Node
    term: Term
    weight: float
    targets: Targets

    def fit(self) -> Fit:
        try:
            return self.targets.fit(self.term, self.node)
        except SupervisionError as error:
            raise self._named(error) from None

    def pair(self) -> tuple[Any, Any]:
        """The head and the target as the loss sees them."""
        fit = self.fit()
        return _as_scored(self.node.value, fit), fit.target

    def score(self) -> Scored:
        if not self.term._per_sample:
            return self.score_on(self.node.value, self.fit())
        with this_rank_only():  # the ranks may have different numbers of samples
            return mean_of([self.score_on(value, fit) for value, fit in self.samples()])

    def samples(self) -> list[tuple[Any, Fit]]:
        """Each sample of the head with its own target."""
        fit, unlisted = self.fit(), self.term._per_sample
        try:
            values = split_head(self.node.value)
            targets = split_target(fit.target, len(values), unlisted=unlisted)
            masks = split_target(fit.mask, len(values), unlisted=unlisted)
        except SupervisionError as error:
            raise self._named(error) from None
        fits = [fit.of_sample(self.term.loss, target, mask) for target, mask in zip(targets, masks, strict=True)]
        return list(zip(values, fits, strict=True))

    def score_on(self, value: Any, fit: Fit) -> Scored:
        """The loss on the head or on one of its samples."""
        loss: Any = self.term.loss
        if fit.enlarge_to is not None or not fit.takes_half:
            value = _as_scored(value, fit)
        try:
            if fit.prepares:
                if fit.prepared is None:
                    fit.prepared = loss._prepare(value, fit.target, fit.mask)
                result = loss._score(value, fit.prepared)
            elif fit.mask is None:
                result = loss(value, fit.target)
            else:
                result = loss(value, fit.target, mask=fit.mask)
        except SupervisionError as error:
            raise self._named(error) from error.__cause__
        except (torch.OutOfMemoryError, MemoryError):
            raise  # batch-size finders look for these types
        except Exception as error:
            raise SupervisionError(
                f"Head {self.name!r}: {loss_name(loss)} failed on {describe(value)} with the target "
                f"{describe(fit.target)}: {type(error).__name__}: {str(error).rstrip('.')}. "
                "Check the head's channels and the target's shape, dtype and range against what this loss takes."
            ) from error
        parts: Mapping[str, Any] = {}
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            result, parts = result
            parts = {str(key): self._scalar(torch.as_tensor(part)).detach() for key, part in parts.items()}
        result = self._scalar(result)
        return (result if fit.any_counted is None else torch.where(fit.any_counted, result, 0)), parts

    def anchor(self) -> Tensor:
        """A zero that depends on the head and its loss, whatever they hold, so that DDP sees their parameters used."""
        tensors = [*tensors_in(self.node.value), *self.term.parameters()]
        empty = [tensor[None][:0].sum().real for tensor in tensors if tensor.requires_grad]
        return torch.stack([widen(zero) for zero in empty]).sum()

    def has_gradient(self) -> bool:
        value = self.node.value
        return value.requires_grad if isinstance(value, Tensor) else any(t.requires_grad for t in tensors_in(value))

    def _scalar(self, result: Any) -> Tensor:
        if not isinstance(result, Tensor) or result.numel() != 1:
            raise SupervisionError(
                f"Head {self.name!r}: {loss_name(self.term.loss)} must return a scalar tensor, but returned "
                f"{describe(result)}. Reduce it (reduction='mean'), or wrap a NumPy loss in ExternalLoss."
            )
        return widen(result.reshape(()) if result.ndim else result)

    def _named(self, error: SupervisionError) -> SupervisionError:
        return SupervisionError(f"Head {self.name!r}: {error}")


def score_all(heads: Sequence[Head]) -> dict[str, Scored]:
    return {head.name: head.score() for head in heads}


def mean_of(samples: list[Scored]) -> Scored:
    """The mean of the samples' losses, and of each part over the samples that have it."""
    keys = dict.fromkeys(key for _, parts in samples for key in parts)
    means = {key: torch.stack([p[key].float() for _, p in samples if key in p]).mean() for key in keys}
    return torch.stack([loss for loss, _ in samples]).mean(), means


def _as_scored(value: Any, fit: Fit) -> Any:
    value = map_tensors(widen, value)
    return value if fit.enlarge_to is None else resize(value, fit.enlarge_to, "linear", None)
