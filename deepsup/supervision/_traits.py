"""What a loss declares about itself. All that is known or assumed of third-party losses is in this file."""

import copy
import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._torch_private import calls_forward_alone
from ._nested import bare
from ._sample_scores import SampleScores

Activation = Literal["sigmoid", "softmax"]
Form = Literal[Activation, "values"] | None


class Stages(Protocol):
    """A loss of ours, bound to one target. It scores heads of the target's size, and enlarges others by itself."""

    def group(self, head: Tensor) -> Hashable:
        """Heads of one loss that are equal in this can be scored together."""

    def together(self, group: Sequence[tuple[Any, Tensor]]) -> list[tuple[Tensor, Callable[[], SampleScores]]]:
        """Score each head by its stages: its loss, with a graph of its own, and a way to its samples' scores."""


StandIn = Callable[["Traits", Tensor, Tensor], Stages | None]
"""Stages that give another's loss as a sum, on an enlarged head and a target, or ``None`` if that is not certain."""

stand_ins: list[StandIn] = []  # from deepsup.losses, which lies above this package


class _Stock(NamedTuple):
    target: Literal["labels", "same shape", "other"]
    activation: Activation | None = None
    by_element: bool = True


_STOCK = {
    id(function): stock
    for module, twin, stock in [
        (nn.CrossEntropyLoss, F.cross_entropy, _Stock("labels", "softmax")),
        (nn.NLLLoss, F.nll_loss, _Stock("labels")),
        (nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits, _Stock("same shape", "sigmoid")),
        (nn.MultiLabelSoftMarginLoss, F.multilabel_soft_margin_loss, _Stock("same shape", "sigmoid", False)),
        (nn.SoftMarginLoss, F.soft_margin_loss, _Stock("same shape", "sigmoid")),
        (nn.MSELoss, F.mse_loss, _Stock("same shape")),
        (nn.L1Loss, F.l1_loss, _Stock("same shape")),
        (nn.SmoothL1Loss, F.smooth_l1_loss, _Stock("same shape")),
        (nn.HuberLoss, F.huber_loss, _Stock("same shape")),
        (nn.BCELoss, F.binary_cross_entropy, _Stock("same shape")),
        (nn.KLDivLoss, F.kl_div, _Stock("same shape")),
        (nn.PoissonNLLLoss, F.poisson_nll_loss, _Stock("same shape")),
        (nn.HingeEmbeddingLoss, F.hinge_embedding_loss, _Stock("same shape")),
        (nn.MultiMarginLoss, F.multi_margin_loss, _Stock("other", None, False)),
        (nn.MultiLabelMarginLoss, F.multilabel_margin_loss, _Stock("other", None, False)),
    ]
    for function in (getattr(module, "forward", None), twin)
}
TORCH_IGNORE_INDEX = -100


class Traits:
    """The traits of a loss, read when they are asked for, so that a later change to its attributes counts.

    A subclass counts as torch's or ours only while it keeps their ``forward``: others may compute anything.

    Attributes:
        is_torchs: It is one of torch's own losses, as a module, a function or a ``partial``.
        is_ours: It is one of ``deepsup.losses``, whose two stages can be called apart.
        takes_labels: It is torch's cross-entropy or negative log-likelihood.
        takes_same_shape: It is one of torch's element-wise losses.
    """

    def __init__(self, loss: Any) -> None:
        self.loss = loss
        function = loss.func if isinstance(loss, partial) else getattr(type(loss), "forward", loss)
        self._stock = stock = _STOCK.get(id(function))
        self.is_torchs = stock is not None
        self.takes_labels = stock is not None and stock.target == "labels"
        self.takes_same_shape = stock is not None and stock.target == "same shape"
        self.is_ours = (
            stock is None
            and hasattr(type(loss), "_stages")
            and function.__module__.startswith("deepsup.")
            and calls_forward_alone(loss)
        )

    @property
    def rescale(self) -> Any:
        return None if self.is_torchs and not _has(self.loss, "rescale") else getattr(self.loss, "rescale", None)

    @property
    def ignore_index(self) -> int | None:
        index: int | None = self._option("ignore_index", TORCH_IGNORE_INDEX if self.takes_labels else None)
        return index

    @property
    def hidden_ignore_index(self) -> int | None:
        """The ``ignore_index`` of a loss inside this one, which may not get the same target, if this one has none."""
        found = (getattr(part, "ignore_index", None) for part in self._parts()[1:] if self.ignore_index is None)
        return next((index for index in found if index not in (None, TORCH_IGNORE_INDEX)), None)

    @property
    def class_weight(self) -> Tensor | None:
        """The class weights of torch's cross-entropy, which also go into the divisor of its mean."""
        weight: Tensor | None = self._option("weight", None) if self.takes_labels else None
        return weight

    @property
    def sums(self) -> bool:
        return self.is_torchs and self._option("reduction", "mean") == "sum"

    @property
    def activation(self) -> Activation | None:
        """What the loss puts the head through, so that it takes logits. MONAI and smp have attributes for it."""
        if self._stock is not None:
            return self._stock.activation
        declared: Activation | None = getattr(type(self.loss), "_activation", None)
        for part in self._parts():
            if getattr(part, "softmax", None) is True:
                return "softmax"
            if getattr(part, "sigmoid", None) is True:
                return "sigmoid"
            if isinstance(is_softmax := getattr(part, "use_softmax", None), bool):  # MONAI's focal loss
                return "softmax" if is_softmax else "sigmoid"
            if getattr(part, "from_logits", None) is True:
                return "softmax" if getattr(part, "mode", None) == "multiclass" else "sigmoid"
        return declared

    @property
    def form(self) -> Form:
        """What the loss takes a head for: logits under an activation, or the values themselves. ``None`` is unknown."""
        if (activation := self.activation) is not None or self.takes_labels:
            return activation or "softmax"  # log-probabilities are logits too
        has_none = any(getattr(self.loss, flag, None) is False for flag in ("sigmoid", "from_logits"))
        has_none &= getattr(self.loss, "other_act", None) is None
        return "values" if self.is_torchs or self.is_ours or has_none else None

    @property
    def takes_losses(self) -> bool:
        """Whether its heads are losses that the network has computed."""
        return getattr(type(self.loss), "_takes_losses", False)

    @property
    def scores_samples(self) -> bool:
        """Whether :meth:`sample_scores` knows this loss."""
        return self.is_torchs and self._option("reduction", "mean") != "none"

    @property
    def scores_elements(self) -> bool:
        """Whether it is one of torch's with a loss for each element or label, so that a mask can weigh those."""
        return self.scores_samples and self._stock is not None and self._stock.by_element

    @property
    def temperature(self) -> float | None:
        """The temperature of our ``Distill``; ``None`` for any other loss."""
        return getattr(self.loss, "temperature", None) if self.is_ours else None

    @property
    def spans_batch(self) -> bool:
        """Whether it is batch Dice, which MONAI calls ``batch``."""
        return any(getattr(p, "batch_dice", False) or getattr(p, "batch", None) is True for p in self._parts())

    def divisor(self, target: Any) -> Tensor | None:
        """What torch's cross-entropy divides by on these labels; ``None`` for any other loss or target."""
        if not self.takes_labels or self.sums or not isinstance(target, Tensor) or target.is_floating_point():
            return None
        weights = self.label_weights(target)
        return weights.count_nonzero() if self.class_weight is None else weights.sum()

    def label_weights(self, labels: Tensor) -> Tensor:
        """What each label counts in that divisor."""
        counted, weight = labels.long().ne(self._option("ignore_index", TORCH_IGNORE_INDEX)), self.class_weight
        return (
            counted if weight is None else weight.to(labels.device)[labels.long().clamp(0, len(weight) - 1)] * counted
        )

    def cross_entropy_options(self) -> dict[str, Any] | None:
        """All that decides the result of torch's cross-entropy; ``None`` if our ways can't stand in for the loss."""
        if not self.takes_labels or self.activation != "softmax":
            return None
        options = {"weight": None, "ignore_index": TORCH_IGNORE_INDEX, "reduction": "mean", "label_smoothing": 0.0}
        if isinstance(self.loss, nn.Module):
            plain = calls_forward_alone(self.loss) and "forward" not in vars(self.loss)
        else:
            plain = not getattr(self.loss, "args", ()) and set(getattr(self.loss, "keywords", ())) <= set(options)
        found = {name: self._option(name, default) for name, default in options.items()}
        return found if plain and found["reduction"] in ("mean", "sum") and 0 <= found["label_smoothing"] <= 1 else None

    def stages(self, head: Tensor, target: Any, mask: Any) -> Stages | None:
        """All that depends on the target alone, done once: for a loss of ours, or one that ours can stand in for."""
        if self.is_ours:
            stages: Stages = self.loss._stages(head, target, mask)  # noqa: SLF001
            return stages
        if mask is not None:
            return None
        return next(filter(None, (stand_in(self, head, target) for stand_in in stand_ins)), None)

    def sample_scores(self, head: Tensor, target: Tensor, mask: Tensor | None = None) -> SampleScores:
        """Each sample's part in a loss of torch's, with a graph. The mask has the head's axes, each full or 1."""
        if isinstance(self.loss, nn.Module):
            unreduced: Any = copy.copy(self.loss)
            unreduced.reduction = "none"
        else:
            unreduced = partial(self.loss, reduction="none")
        has_labels = self.takes_labels and not target.is_floating_point()
        if mask is not None:  # what is masked may be NaN, or no class
            counted = mask != 0
            head, target = head.where(counted, 0), target.where(counted[:, 0] if has_labels else counted, 0)
        values = _by_rows(unreduced, head, target) if has_labels else unreduced(head, target)
        counts = self.label_weights(target) if has_labels else None
        if mask is not None:
            weights = bare(mask).to(values.dtype).expand_as(head)[:, 0 if values.ndim < head.ndim else slice(None)]
            values, counts = values * weights, weights if counts is None else counts * weights
        total = _rows(values).sum(1)
        if self._option("reduction", "") == "batchmean":
            count = torch.ones_like(total)
        elif counts is None:
            count = torch.full_like(total, _rows(values).shape[1])
        else:
            count = _rows(counts).sum(1, dtype=total.dtype)
        return SampleScores.of_pixels(total, count, is_sum=self.sums)

    def _option(self, name: str, default: Any) -> Any:
        if isinstance(self.loss, partial):
            return self.loss.keywords.get(name, default)
        return getattr(self.loss, name, default)

    def _parts(self) -> list[Any]:
        return list(self.loss.modules()) if isinstance(self.loss, nn.Module) else [self.loss]


def loss_name(loss: Any) -> str:
    return getattr(loss.func if isinstance(loss, partial) else loss, "__name__", type(loss).__name__)


def takes_mask(function: Callable[..., Any], *, by_name: bool = False) -> bool:
    """Whether it can be called with ``mask=``; with ``by_name``, whether it has such a parameter that is not bound."""
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except (TypeError, ValueError):
        return not by_name  # the call itself will tell
    if by_name:
        return "mask" in parameters and any(
            parameters["mask"].default is free for free in (None, inspect.Parameter.empty)
        )
    return "mask" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _by_rows(loss: Callable[..., Tensor], head: Tensor, labels: Tensor) -> Tensor:
    """Where the classes lie last in memory, torch's losses are several times as fast on ``(N, C)``."""
    if head.ndim < 3 or not head.movedim(1, -1).is_contiguous():
        return loss(head, labels)
    return loss(head.movedim(1, -1).flatten(0, -2), labels.flatten()).view_as(labels)


def _rows(values: Tensor) -> Tensor:
    """``(B, any)``."""
    values = bare(values)
    return values.flatten(1) if values.ndim > 1 else values.reshape(-1, 1)


def _has(loss: Any, name: str) -> bool:
    """``hasattr``, without the exception that makes a miss on an ``nn.Module`` slow."""
    return name in vars(loss) or hasattr(type(loss), name)
