"""The targets of one step: chosen for each term, and made once for each size."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._derived import Derived, Reads
from .._errors import SupervisionError, describe, listing
from .._nested import computed, items_of, map_tensors, tensors_in, widen
from .._rescale import POOLING, Mode, Size, checked_mode, resize
from .._term import Source, Teacher, Term, TermSpec, spec_of
from .._traits import TORCH_IGNORE_INDEX, Stages, Traits, loss_name, takes_mask
from .._tree import Node
from ..deferred._head import HEAD_TYPES, Deferred
from ._given import given_for
from ._shapes import CLASSES_LAST, accepts, check_axes, check_mask, check_target, element_mask, has_classes_last


@dataclass(slots=True)
class PreparedTarget:
    """What a loss gets beside a head. Heads of one term that are scored in one shape share one.

    Attributes:
        mode: How the target met the head.
        enlarge_to: Under ``rescale="output"``, the size at which the head is scored.
        divisor: What torch's cross-entropy divides by.
        aligns_corners: It is enlarged with ``align_corners``, which only torch does.
        stages: A loss of ours, bound to this target by the first head that needs it.
    """

    traits: Traits
    target: Any
    mask: Any
    mode: Mode
    enlarge_to: Size | None = None
    divisor: Tensor | None = None
    aligns_corners: bool = False
    stages: Stages | None = None

    def with_only(self, target: Any, mask: Any) -> "PreparedTarget":
        """The same for some of the samples."""
        return replace(self, target=target, mask=mask, divisor=self.traits.divisor(target), stages=None)


def mode_for(spec: TermSpec, traits: Traits, ndim: int) -> Mode:
    """How the target meets a head with this many axes."""
    mode = spec.rescale
    if mode == "auto" and (declared := traits.rescale):
        mode = checked_mode(declared)
    if mode == "auto":
        return "none" if ndim < 4 else "nearest" if spec.teacher is None else "area"  # (B, T, C) is no image
    return mode if ndim >= 3 or mode == "given" else "none"


class Targets:
    def __init__(self, outputs: Any, targets: Any, *, training: bool, has_deferred: bool = False) -> None:
        self.training, self.has_deferred = training, has_deferred
        self.is_one_tensor = isinstance(outputs, HEAD_TYPES)
        self._outputs = outputs
        self._targets = targets
        self._teachers: dict[Source, Tensor | Deferred] = {}
        self._chosen: dict[Source, Any] = {}
        self._moved: dict[Tensor, Tensor] = {}
        self._prepared: dict[tuple[Any, ...], PreparedTarget] = {}
        self._sizes: dict[tuple[Any, ...], dict[Size, Tensor]] = {}

    def set_teacher(self, source: Source, head: Tensor | Deferred) -> None:
        self._teachers[source] = head

    def choose(self, source: Source, argument: str = "target") -> Any:
        """What a term's ``target`` or ``mask`` names, at its own size."""
        if source not in self._chosen:
            chosen = self._targets if source is None else self._look_up(source, argument)
            self._chosen[source] = widen(chosen) if isinstance(chosen, Tensor) else chosen
        return self._chosen[source]

    def as_the_head(self, given: Any, spec: TermSpec, node: Node) -> Any:
        """The target or mask with its classes first, if it has the axes of a head under ``class_dim=-1``."""
        if spec.class_dim == 1 or not (
            isinstance(given, Tensor) and node.is_leaf and given.ndim == node.value.ndim > 2
        ):
            return given
        return self._moved.setdefault(given, given.movedim(-1, 1))  # its sizes are kept by its identity

    def reads(self, source: Source) -> Reads:
        """Which of the targets a term's target is made from; and for a callable, which of the outputs."""
        if isinstance(source, Derived):
            return source.reads(self._outputs, self._targets, training=self.training)
        if isinstance(source, Teacher):
            return Reads(frozenset(), frozenset())
        places = {id(tensor): i for i, tensor in enumerate(tensors_in(self._targets))}
        try:
            chosen = self._targets if source is None else self._look_up(source, "target")
        except SupervisionError:  # a term that is not scored needs no target
            chosen = None
        return Reads(frozenset(), frozenset(places[id(t)] for t in tensors_in(chosen)), places.get(id(chosen)))

    def teachers(self, source: Source) -> list[Any]:
        """The outputs that a term's target is made from."""
        if isinstance(source, Teacher):
            return [self._teachers[source]]
        read = self.reads(source).outputs if isinstance(source, Derived) else ()
        return [tensor for i, tensor in enumerate(tensors_in(self._outputs, HEAD_TYPES) if read else ()) if i in read]

    def shape(self) -> tuple[int, ...]:
        """The shape of one sample of the first target: a measure of the images' size."""
        return next((tuple(tensor.shape[1:]) for tensor in tensors_in(self._targets)), ())

    def prepare(self, term: Term, spec: TermSpec, node: Node) -> PreparedTarget:
        """The target and mask for this head, checked against the term's loss."""
        node = _outlined(node)
        head = node.value
        key = (spec, head.shape, head.dtype) if isinstance(head, Tensor) else (spec, node.name)
        if key not in self._prepared:
            traits = Traits(term.loss)
            prepared = self.fitted(traits, spec, node)
            if prepared.enlarge_to is not None:
                key = (spec, head.shape[:2] + prepared.enlarge_to, head.dtype)
                if key in self._prepared:
                    return self._prepared[key]
            compares_classes = spec.class_dim == 1 and getattr(term.loss, "_compares_classes", False)
            if compares_classes and has_classes_last(head, tensors_in(self._targets)):
                raise SupervisionError(f"{loss_name(term.loss)} takes its axis 1 for the classes. {CLASSES_LAST}")
            if traits.is_torchs and isinstance(head, Tensor):
                shape = head.shape if prepared.enlarge_to is None else (*head.shape[:2], *prepared.enlarge_to)
                check_target(traits, tuple(shape), prepared.target, node.stack)
                prepared.divisor = traits.divisor(prepared.target)
                if prepared.mask is not None and traits.scores_elements:
                    prepared.mask = element_mask(traits, tuple(shape), prepared.mask)
            if prepared.mode == "given":
                return prepared
            self._prepared[key] = prepared
        return self._prepared[key]

    def fitted(self, traits: Traits, spec: TermSpec, node: Node, mode: Mode | None = None) -> PreparedTarget:
        """The target and mask brought together with this head, by the term's mode or by another."""
        node = _outlined(node)
        head, target = node.value, self.choose(spec.target)
        mask = None if spec.mask is None else self.choose(spec.mask, "mask")
        mode = mode or mode_for(spec, traits, head.ndim if isinstance(head, Tensor) else 0)
        if mode == "given":
            return PreparedTarget(traits, *self._given(spec, node, target, mask), mode)
        target, mask = self.as_the_head(target, spec, node), self.as_the_head(mask, spec, node)
        if mode == "none" or not isinstance(head, Tensor):
            return PreparedTarget(traits, target, mask, mode)

        size = tuple(head.shape[2:])
        if not isinstance(target, Tensor) or (target.ndim <= min(len(size), 2) and spec.rescale == "auto"):
            return PreparedTarget(traits, target, self._resized_mask(mask, size, mode), "none")  # nothing spatial
        if mask is None and mode == "nearest" and head.ndim <= 5 and target.shape == head.shape:
            return PreparedTarget(traits, target, None, mode)
        check_axes(head, target, node.stack)
        full = tuple(target.shape[-len(size) :])
        if mask is not None:
            check_mask(head, target, mask)
            if mode == "output":
                mask = self._resized_mask(mask, full, mode)
            elif _is_spatial(mask, size) and mask.shape[-len(size) :] != size:
                # First to the target's size, so that the two agree on which of its pixels count.
                mask = self._resized_mask(mask, full, "nearest")
        if mode == "output":
            return PreparedTarget(traits, target, mask, mode, full, aligns_corners=spec.align_corners)
        blends = mode in POOLING or callable(mode)
        if blends and full != size and (hidden := traits.hidden_ignore_index) is not None:
            raise SupervisionError(
                f"a part of {loss_name(traits.loss)} has ignore_index={hidden}, which pooling the target would blend "
                f"into other labels. Give the loss itself the attribute ignore_index = {hidden}, or use "
                "rescale='nearest'."
            )
        resized = self._resized(target, size, mode, traits.ignore_index if blends else None, mask, spec.align_corners)
        return PreparedTarget(traits, resized, self._resized_mask(mask, size, mode), mode)

    def readings_accepted(self, term: Term, tensor: Tensor) -> tuple[bool, bool]:
        """Whether the term's loss accepts a bare tensor as one head, and as a stack. Without a target, both."""
        spec, traits = spec_of(term), Traits(term.loss)
        target: Any = None if self._targets is None or spec.teacher is not None else self.choose(spec.target)
        targets = tensors_in(target) if isinstance(target, Tensor) or spec.rescale == "given" else []
        if not targets or spec.stack_dim is None:
            return True, True
        if not -tensor.ndim <= spec.stack_dim < tensor.ndim or not tensor.shape[spec.stack_dim]:
            return True, False

        def fits(shape: tuple[int, ...], targets: list[Tensor]) -> bool:
            resized = mode_for(spec, traits, len(shape)) not in ("none", "given")
            return any(accepts(traits, shape, each, resized=resized) for each in targets)

        part = tuple(tensor.select(spec.stack_dim, 0).shape)
        if spec.rescale == "given" and isinstance(target, Tensor) and -target.ndim <= spec.stack_dim < target.ndim:
            unstacked = list(target.unbind(spec.stack_dim)[:1])
            return fits(tensor.shape, targets + unstacked), fits(part, unstacked)
        return fits(tensor.shape, targets), fits(part, targets)

    def _look_up(self, source: Source, argument: str) -> Any:
        targets = self._targets
        if isinstance(source, Teacher):
            with torch.no_grad():
                return computed(self._teachers[source]).detach()
        if isinstance(source, Derived):
            try:
                return source(self._outputs, targets)
            except (IndexError, KeyError, TypeError) as error:
                if self.training:
                    raise
                raise SupervisionError(
                    f"the callable of {argument}= failed in eval mode, where the output is {describe(self._outputs)}: "
                    f"{type(error).__name__}: {error}. If it reads a head that eval mode lacks, take the heads that "
                    "it has out of its term with exclude=."
                ) from error
        items = dict(items_of(targets) or ())
        if source in items:
            return items[source]
        if isinstance(source, int) and isinstance(targets, list | tuple) and -len(targets) <= source < 0:
            return targets[source]
        found = f"have the keys {listing(items)}" if items else f"are just {describe(targets)}"
        raise SupervisionError(
            f"its term asks for {argument}={source!r}, but the targets {found}. "
            f"Correct {argument}=, or add it to the batch."
        )

    def _given(self, spec: TermSpec, node: Node, targets: Any, masks: Any) -> tuple[Any, Any]:
        def pick(given: Any) -> Any:
            own = given_for(node, given, spec.stack_dim, training=self.training)
            return self.as_the_head(map_tensors(widen, own), spec, node)

        target = pick(targets)
        if items_of(masks) is not None:
            return target, pick(masks)
        if not isinstance(node.value, Tensor):
            return target, masks
        masks = self.as_the_head(masks, spec, node)
        if self._resized_mask(masks, tuple(node.value.shape[2:]), "given") is not masks:
            raise SupervisionError(
                "under rescale='given' its target may hold masked values where a resized mask counts. "
                "Give mask= one mask for each head, like the targets."
            )
        return target, masks

    def _resized(
        self, target: Tensor, size: Size, mode: Any, ignore_index: int | None, mask: Any, align_corners: bool = False
    ) -> Tensor:
        if not callable(mode) and target.shape[-len(size) :] == size:
            return resize(target, size, mode, None)
        if not (callable(mode) or (mode in POOLING and _varies(mask, size))):
            mask = None
        key = (id(target), len(size), id(mode) if callable(mode) else mode, ignore_index, id(mask), align_corners)
        made = self._sizes.setdefault(key, {})
        if size in made:
            return made[size]
        if callable(mode):
            made[size] = self._by_callable(mode, target, size, ignore_index, mask)
        elif mask is not None:
            made[size] = resize(
                target, size, mode, ignore_index, _counted(mask, target, len(size)), align_corners=align_corners
            )
        elif mode == "max" or (mode == "area" and ignore_index is None):
            made[size] = resize(_nearest_above(target, made, size), size, mode, ignore_index)
        else:
            made[size] = resize(target, size, mode, ignore_index, align_corners=align_corners)
        return made[size]

    def _by_callable(self, function: Any, target: Tensor, size: Size, ignore_index: int | None, mask: Any) -> Any:
        labelled = None if ignore_index is None else target.float() != ignore_index
        if takes_mask(function, by_name=True):
            return function(target, size, mask=labelled if mask is None else mask)
        resized = function(target, size)
        may_blend = isinstance(resized, Tensor) and resized.is_floating_point() and ignore_index != TORCH_IGNORE_INDEX
        is_resized = target.shape[-len(size) :] != size
        if is_resized and (_varies(mask, size) or (may_blend and labelled is not None and not labelled.all())):
            raise SupervisionError(
                "the callable of rescale= is not told which pixels count, so masked or ignored values of the target "
                "would reach those that do. Give it a parameter mask, (target, size, mask), and leave the others out."
            )
        return resized

    def _resized_mask(self, mask: Any, size: Size, mode: Mode) -> Any:
        if not size or not _is_spatial(mask, size):
            return mask
        size = tuple(1 if old == 1 else new for old, new in zip(mask.shape[-len(size) :], size, strict=True))
        if mask.shape[-len(size) :] == size:
            return mask
        mode = mode if mode in ("nearest", "crop") else "max" if mask.dtype == torch.bool else "area"
        return self._resized(mask, size, mode, None, None)


def _outlined(node: Node) -> Node:
    """The node with a deferred head as a tensor that has its shape, and no values."""
    if not isinstance(node.value, Deferred):
        return node
    return replace(node, value=torch.empty(node.shape, device="meta"), class_dim=1)


def _is_spatial(mask: Any, size: Size) -> bool:
    return isinstance(mask, Tensor) and mask.ndim > len(size)


def _varies(mask: Any, size: Size) -> bool:
    return _is_spatial(mask, size) and max(mask.shape[-len(size) :]) > 1


def _counted(mask: Tensor, target: Tensor, spatial: int) -> Tensor:
    """The mask as booleans that broadcast to the target."""
    counted = mask != 0
    if counted.ndim < target.ndim:
        counted = counted.unsqueeze(1)
    elif counted.ndim > target.ndim:
        counted = counted.any(1)
    elif target.ndim == spatial + 2 and target.shape[1] == 1:
        counted = counted.any(1, keepdim=True)
    leading = zip(counted.shape[:-spatial], target.shape[:-spatial], strict=False)
    if counted.ndim != target.ndim or any(length not in (1, full) for length, full in leading):
        raise SupervisionError(
            f"its mask {describe(mask)} does not fit its target {describe(target)}. "
            "Give the mask the target's batch and channel axes, or size 1 there."
        )
    return resize(counted, tuple(target.shape[-spatial:]), "nearest", None)


def _nearest_above(target: Tensor, made: dict[Size, Tensor], size: Size) -> Tensor:
    """The smallest finished scale that pools to ``size`` exactly as the full target would."""
    full = target.shape[-len(size) :]
    usable = [
        tensor
        for between, tensor in made.items()
        if all(a % b == 0 and b % c == 0 for a, b, c in zip(full, between, size, strict=True))
    ]
    return min(usable, key=Tensor.numel, default=target)
