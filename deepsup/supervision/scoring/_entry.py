"""One term on one head: its target, and its loss."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..._torch_private import version_of
from .._errors import SupervisionError, describe
from .._nested import is_listed, items_of, map_tensors, split_head, split_target, tensors_in, widen
from .._ranks import this_rank_only, world_size
from .._rescale import resize
from .._sample_scores import SampleScores
from .._term import Term, TermSpec
from .._traits import Stages, loss_name
from .._tree import Node
from ..deferred._head import HEAD_TYPES
from ._shapes import choose_one
from ._targets import PreparedTarget, Targets


class HeadLoss(NamedTuple):
    """An entry's loss.

    Attributes:
        parts: What the loss returned for logging.
        by_sample: Gives what each sample adds to it, where that is known without calling it on each.
        needs_other_ranks: It is normalised over this rank alone, and its samples' scores have a graph.
    """

    loss: Tensor
    parts: Mapping[str, Tensor]
    by_sample: Callable[[], SampleScores] | None = None
    needs_other_ranks: bool = False

    @classmethod
    def of(cls, scores: SampleScores, parts: Mapping[str, Tensor] | None = None) -> "HeadLoss":
        return cls(scores.loss(), parts or {}, lambda: scores, needs_other_ranks=True)


@dataclass(slots=True, eq=False)
class Entry:
    """A line of the breakdown. Its target is made on first use, so that weight 0 costs nothing.

    Attributes:
        node: The head as the term reads it: unless it is deferred, with the classes on axis 1.
        is_local: Another rank has skipped the head, so its loss is this rank's alone.
        has_faded: In eval mode, it ends the run at weight 0, and is scored for its own curve only.
    """

    name: str
    node: Node
    term: Term
    spec: TermSpec
    weight: float
    targets: Targets
    is_local: bool = False
    has_faded: bool = False

    @property
    def is_scored(self) -> bool:
        return bool(self.weight) or self.has_faded

    def computed(self) -> "Entry":
        node = self.node.computed() if self.targets.has_deferred else self.node
        return self if node is self.node else replace(self, node=node)

    def prepared(self) -> PreparedTarget:
        try:
            return self.targets.prepare(self.term, self.spec, self.node)
        except SupervisionError as error:
            raise self.named(error) from None

    def pair(self) -> tuple[Any, Any]:
        """The head and the target as the loss sees them."""
        entry = self.computed()
        return as_scored(entry.node.value, prepared := entry.prepared()), prepared.target

    def is_teacher(self) -> bool:
        """Whether its target is made from the network's own outputs."""
        return bool(self.targets.teachers(self.spec.target))

    def score(self) -> HeadLoss:
        entry = self.computed()
        if not self.spec.per_sample:
            return self.score_on(entry.node.value, entry.prepared())
        with this_rank_only():  # the ranks may have different numbers of samples
            return mean_of([self.score_on(value, prepared) for value, prepared in entry.samples()])

    def samples(self) -> list[tuple[Any, PreparedTarget]]:
        """Each sample of the head with its own target."""
        entry = self.computed()
        prepared, unlisted = entry.prepared(), self.spec.per_sample
        try:
            values = split_head(entry.node.value)
            targets = split_target(prepared.target, len(values), unlisted=unlisted)
            masks = split_target(prepared.mask, len(values), unlisted=unlisted)
        except SupervisionError as error:
            raise self.named(error) from None
        return [(value, prepared.with_only(*rest)) for value, *rest in zip(values, targets, masks, strict=True)]

    def score_on(self, value: Any, prepared: PreparedTarget) -> HeadLoss:
        """The loss on the head, or on some of its samples."""
        if prepared.aligns_corners:
            value = as_scored(value, prepared)
        if (stages := self.stages(value, prepared)) is not None:
            return staged_loss(prepared, *stages.together([(stages, value)])[0])
        traits = prepared.traits
        if not (traits.scores_samples and isinstance(value, Tensor)):
            return self._call_foreign(value, prepared)
        by_sample = partial(self._sample_scores, value, prepared)
        is_plain = prepared.mask is None and self.spec.class_dim == 1 and not self.targets.has_deferred
        if not (is_plain and self.targets.training and world_size() == 1):
            return HeadLoss.of(by_sample())
        # Torch's own mean is faster than its losses by element.
        counts = None if prepared.divisor is None else prepared.divisor > 0  # where nothing does, it is 0/0
        if counts is None or (counts.is_cpu and counts):  # on a GPU, looking would cost more than the guard
            return HeadLoss(self._call(value, prepared).loss, {}, by_sample)
        if traits.class_weight is not None:  # then its gradient is 0/0 too
            value = torch.where(counts, value, 0)
        return HeadLoss(torch.where(counts, self._call(value, prepared).loss, 0), {}, by_sample)

    def has_gradient(self) -> bool:
        value = self.node.value
        if isinstance(value, Tensor):
            return value.requires_grad
        return any(head.requires_grad for head in tensors_in(value, HEAD_TYPES))

    def stages(self, value: Any, prepared: PreparedTarget) -> Stages | None:
        """A loss of ours bound to the target: the term's own, or a stand-in that spares enlarging the head."""
        size = prepared.enlarge_to
        if not isinstance(value, Tensor) or not (prepared.traits.is_ours or size not in (None, value.shape[2:])):
            return None
        if not prepared.traits.is_ours and _is_traced(value):
            return None
        if prepared.stages is None:
            if size is not None or self.targets.has_deferred:  # only its shape, dtype and device are read
                value = value.new_empty(()).expand(*value.shape[:2], *(size or value.shape[2:]))
            try:
                prepared.stages = prepared.traits.stages(value, prepared.target, prepared.mask)
            except Exception:
                with self.explained(value, prepared):
                    raise
        return prepared.stages

    def _sample_scores(self, value: Tensor, prepared: PreparedTarget) -> SampleScores:
        with self.explained(value, prepared):
            return prepared.traits.sample_scores(as_scored(value, prepared), prepared.target, prepared.mask)

    def _call_foreign(self, value: Any, prepared: PreparedTarget) -> HeadLoss:
        if not isinstance(target := prepared.target, Tensor) or target.is_inference():
            return self._call(value, prepared)
        version, score = version_of(target), self._call(value, prepared)
        if version_of(target) != version:
            raise SupervisionError(
                f"Head {self.name!r}: {loss_name(self.term.loss)} changes its target in place, which other heads and "
                "the metrics get too. Have the loss work on target.clone()."
            )
        return score

    def _call(self, value: Any, prepared: PreparedTarget) -> HeadLoss:
        value = as_scored(value, prepared)
        try:
            loss, target, mask = self.term.loss, prepared.target, prepared.mask
            result = loss(value, target) if mask is None else loss(value, target, mask=mask)
        except Exception:
            with self.explained(value, prepared):
                raise
        parts: Mapping[str, Any] = {}
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            result, parts = result
            parts = {str(key): self._scalar(torch.as_tensor(part)).detach() for key, part in parts.items()}
        return HeadLoss(
            _on_device_of(value, self._scalar(result)), {key: _on_device_of(value, part) for key, part in parts.items()}
        )

    @contextmanager
    def explained(self, value: Any, prepared: PreparedTarget | None = None) -> Iterator[None]:
        """Raise a loss's error again, with the head's name and the likeliest fix."""
        try:
            yield
        except SupervisionError as error:
            raise self.named(error) from error.__cause__
        except (torch.OutOfMemoryError, MemoryError):
            raise  # batch-size finders look for these types
        except Exception as error:
            if type(error).__module__ == "torch.utils.checkpoint":
                raise  # that is how it ends a recomputation early
            prepared = prepared or self.prepared()
            raise SupervisionError(
                f"Head {self.name!r}: {loss_name(self.term.loss)} failed on {describe(value)} with the target "
                f"{describe(prepared.target)}: {type(error).__name__}: {str(error).rstrip('.')}. "
                + self._likeliest_fix(prepared, error)
            ) from error

    def _likeliest_fix(self, prepared: PreparedTarget, error: Exception) -> str:
        if torch.are_deterministic_algorithms_enabled() and "deterministic implementation" in str(error):
            return (
                "Torch has no deterministic kernel for this loss on this device. Set deterministic='warn', or use a "
                "loss of deepsup.losses: DiceCE(dice_weight=0) is the cross-entropy."
            )
        fixes, target, traits = [], prepared.target, prepared.traits
        if traits.takes_labels and isinstance(target, Tensor) and target.dtype != torch.long:
            fixes.append("Labels must be int64: give target.long(), and resize them by 'nearest' or 'max'.")
        if not (traits.is_torchs or traits.is_ours or self.targets.is_one_tensor) and self.spec.heads == ("**",):
            fixes.append("It got one tensor of the output; if it takes the whole output, set heads='.'.")
        if items_of(target) and self.spec.target is None and not (is_listed(target) and self.spec.per_sample):
            fixes.append(f"It got all the targets. {choose_one(target)}")
        usual = "Check the head's channels and the target's shape, dtype and range against what this loss takes."
        return " ".join([*fixes, usual])

    def _scalar(self, result: Any) -> Tensor:
        if not isinstance(result, Tensor) or result.numel() != 1:
            raise SupervisionError(
                f"Head {self.name!r}: {loss_name(self.term.loss)} must return a scalar tensor, but returned "
                f"{describe(result)}. Reduce it (reduction='mean'), or wrap a NumPy loss in ExternalLoss."
            )
        return widen(result.reshape(()) if result.ndim else result)

    def named(self, error: SupervisionError) -> SupervisionError:
        return type(error)(f"Head {self.name!r}: {error}")


def staged_loss(prepared: PreparedTarget, loss: Tensor, by_sample: Callable[[], SampleScores]) -> HeadLoss:
    if prepared.traits.is_ours:
        return HeadLoss(loss, {}, by_sample)
    # A stand-in gives the sum, and only that has a graph. It joins the samples' scores as a summand of 0.
    scores = by_sample()
    total = scores.total + (loss - loss.detach()) / len(scores.total)
    return HeadLoss.of(scores._replace(total=total, is_sum=prepared.traits.sums))


def _is_traced(head: Tensor) -> bool:
    """Whether a tracer is running that can follow only torch's own operations."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # a tenth of a second that most never need

    is_recorded = bool(torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]
    return is_recorded or get_proxy_mode() is not None or unpack_dual(head).tangent is not None


def _on_device_of(head: Any, scalar: Tensor) -> Tensor:
    """A loss's scalar on the head's device. Constants and counts are made on the CPU, whatever the head is on."""
    like = head if isinstance(head, Tensor) else next(iter(tensors_in(head)), scalar)
    if like.is_cpu or not scalar.is_cpu:
        return scalar
    if scalar.requires_grad:
        return scalar.to(like.device)
    return torch.full((), scalar.item(), device=like.device)  # a copy would make the host wait


def mean_of(samples: list[HeadLoss]) -> HeadLoss:
    """The mean of the samples' losses, and of each part over the samples that have it."""
    keys = dict.fromkeys(key for sample in samples for key in sample.parts)
    means = {key: torch.stack([s.parts[key].float() for s in samples if key in s.parts]).mean() for key in keys}
    return HeadLoss.of(SampleScores.of_own(torch.stack([sample.loss for sample in samples])), means)


def as_scored(value: Any, prepared: PreparedTarget) -> Any:
    """A head in at least float32, and enlarged if its target says so."""
    value = map_tensors(widen, value)
    size = prepared.enlarge_to
    return value if size is None else resize(value, size, "linear", None, align_corners=prepared.aligns_corners)
