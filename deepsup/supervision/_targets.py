"""The targets of one step: chosen for each term, and made once for each size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._errors import SupervisionError, describe, listing
from ._nested import is_listed, items_of, map_tensors
from ._patterns import as_index
from ._rescale import MODES, Size, resize
from ._term import Choice, Mode, Term
from ._torch_losses import any_label_counts, check_shapes, ignore_index_of
from ._tree import BARE, Node


@dataclass(slots=True)
class Fit:
    """What a loss gets beside a head. Heads of one term and shape share one."""

    target: Any
    mask: Any
    mode: Mode
    enlarge_to: Size | None = None  # with rescale="output"
    any_counted: Tensor | None = None
    takes_half: bool = False  # the loss sums in float32 by itself
    prepares: bool = False  # the loss can derive what it needs from the target once, into `prepared`
    prepared: Any = None

    def of_sample(self, loss: Any, target: Any, mask: Any) -> "Fit":
        counted = any_label_counts(loss, target)
        return Fit(target, mask, self.mode, self.enlarge_to, counted, self.takes_half)


def widen(tensor: Tensor) -> Tensor:
    """Half precision as float32; all else as it is."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


class Targets:
    def __init__(self, outputs: Any, targets: Any, *, training: bool) -> None:
        self._outputs = outputs
        self._targets = targets
        self._training = training
        self._chosen: dict[Any, Any] = {}
        self._fits: dict[tuple[Any, ...], Fit] = {}
        self._sizes: dict[tuple[Any, ...], dict[Size, Tensor]] = {}

    def choose(self, choice: Choice, argument: str = "target") -> Any:
        """What a term's ``target`` or ``mask`` names, at its own size."""
        key = (id(choice),) if callable(choice) else choice
        if key not in self._chosen:
            chosen = self._look_up(choice, argument)
            self._chosen[key] = widen(chosen) if isinstance(chosen, Tensor) else chosen
        return self._chosen[key]

    def fit(self, term: Term, node: Node) -> Fit:
        """The target and mask for this head."""
        head = node.value
        key = (term, head.shape, head.dtype) if isinstance(head, Tensor) else (term, node.name)
        if key not in self._fits:
            fit = self._fit(term, node)
            if isinstance(head, Tensor):
                shape = tuple(head.shape) if fit.enlarge_to is None else (*head.shape[:2], *fit.enlarge_to)
                check_shapes(term.loss, shape, fit.target)
                fit.any_counted = any_label_counts(term.loss, fit.target)
                fit.prepares = _prepares(term.loss)
                fit.takes_half = fit.prepares and getattr(term.loss, "_takes_half", False)
            if fit.mode == "given":
                return fit
            self._fits[key] = fit
        return self._fits[key]

    def fits_unstacked(self, term: Term, tensor: Tensor) -> bool:
        """Whether a bare tensor fits the term's target as it stands, as DynUNet's does in eval mode."""
        target = self.choose(term._target)
        if term._rescale == "given" and is_listed(target):
            target = target[0]
        if not isinstance(target, Tensor) or tensor.shape[:1] != target.shape[:1]:
            return False
        if tensor.ndim == target.ndim:
            return term._rescale != "given" or not isinstance(self.choose(term._target), Tensor)
        one_of_a_stack = term._stack_dim == 0 and tensor.shape[1:] == target.shape
        return tensor.shape[2:] == target.shape[1:] and target.shape[1:2] != (1,) and not one_of_a_stack

    def _look_up(self, choice: Choice, argument: str) -> Any:
        targets = self._targets
        if choice is None:
            return targets
        if callable(choice):
            with torch.no_grad():
                return map_tensors(Tensor.detach, choice(self._outputs, targets))
        items = dict(items_of(targets) or ())
        if choice in items:
            return items[choice]
        if isinstance(choice, int) and isinstance(targets, list | tuple) and -len(targets) <= choice < 0:
            return targets[choice]
        found = f"have the keys {listing(items)}" if items else f"are just {describe(targets)}"
        raise SupervisionError(
            f"its term asks for {argument}={choice!r}, but the targets {found}. "
            f"Correct {argument}=, or add it to the batch."
        )

    def _fit(self, term: Term, node: Node) -> Fit:
        head, target = node.value, self.choose(term._target)
        mask = None if term._mask is None else self.choose(term._mask, "mask")
        mode = term._mode(head.ndim if isinstance(head, Tensor) else 0)
        if mode == "given":
            target = self._given(target, node)
            if items_of(mask) is not None:
                return Fit(target, self._given(mask, node), mode)
        if mode == "none" or not isinstance(head, Tensor):
            return Fit(target, mask, mode)

        size = tuple(head.shape[2:])
        if mode == "given":
            return Fit(target, self._resized_mask(mask, size, mode), mode)
        if not isinstance(target, Tensor) or (target.ndim <= min(len(size), 2) and term._rescale == "auto"):
            return Fit(target, self._resized_mask(mask, size, mode), "none")  # nothing spatial to resize
        _check_axes(head, target)
        _check_mask(head, target, mask)
        if mode == "output":
            size = tuple(target.shape[-len(size) :])
            return Fit(target, self._resized_mask(mask, size, mode), mode, size)
        resized = self._resized(target, size, mode, ignore_index_of(term.loss), mask)
        return Fit(resized, self._resized_mask(mask, size, mode), mode)

    def _resized(self, target: Tensor, size: Size, mode: Any, ignore_index: int | None, mask: Any) -> Tensor:
        pools = mode in MODES and mode != "nearest"
        if not (pools and _is_spatial(mask, size) and max(mask.shape[-len(size) :]) > 1):
            mask = None
        ignore_index = ignore_index if pools else None
        key = (id(target), len(size), id(mode) if callable(mode) else mode, ignore_index, id(mask))
        made = self._sizes.setdefault(key, {})
        if size in made:
            return made[size]
        if callable(mode):
            made[size] = mode(target, size)
        elif mask is not None:
            made[size] = resize(target, size, mode, ignore_index, _counted(mask, target, len(size)))
        elif mode == "max" or (mode == "area" and ignore_index is None):
            made[size] = resize(_nearest_above(target, made, size), size, mode, ignore_index)
        else:
            made[size] = resize(target, size, mode, ignore_index)
        return made[size]

    def _resized_mask(self, mask: Any, size: Size, mode: Mode) -> Any:
        if not size or not _is_spatial(mask, size):
            return mask
        size = tuple(1 if old == 1 else new for old, new in zip(mask.shape[-len(size) :], size, strict=True))
        if mask.shape[-len(size) :] == size:
            return mask
        mode = "nearest" if mode == "nearest" else "max" if mask.dtype == torch.bool else "area"
        return self._resized(mask, size, mode, None, None)

    def _given(self, targets: Any, node: Node) -> Any:
        """The item of ``targets`` that stands where the head does in the outputs."""
        target = targets
        alone = isinstance(self._outputs, Tensor) and node.stack is None
        if alone and isinstance(targets, Tensor):
            return targets
        if node.path is BARE and is_listed(targets) and (len(targets) == 1 or not self._training):
            return map_tensors(widen, targets[0])
        for depth, (key, from_end, listed) in enumerate(node.path, 1):
            if node.stack is not None and depth == len(node.path) and isinstance(target, Tensor):
                target = target.unbind(node.stack[0])
            items = {str(name): item for name, item in items_of(target) or ()}
            index = as_index(key)
            if listed and index is not None and not isinstance(target, Mapping) and -len(items) <= index < len(items):
                if self._training and len(items) != index - from_end:
                    raise SupervisionError(
                        f"rescale='given' needs one target per head, but {index - from_end} heads came with "
                        f"{len(items)} targets. Make the loader and the network agree on the number of scales."
                    )
                target = target[index]
            elif key in items:
                target = items[key]
            else:
                found = f"the keys {listing(items)}" if items else describe(target)
                raise SupervisionError(
                    f"rescale='given' needs targets in the structure of the outputs, but in place of {key!r} "
                    f"they have {found}. Give one target per head, or choose a mode that rescales one target."
                )
        return map_tensors(widen, target)


def _prepares(loss: Any) -> bool:
    """Whether calling the loss is no more than our ``_prepare`` and ``_score``: no subclass or hook adds to it."""
    ours = hasattr(type(loss), "_prepare") and type(loss).forward.__module__.startswith("deepsup.")
    return ours and not (loss._forward_hooks or loss._forward_pre_hooks or loss._compiled_call_impl)


def _is_spatial(mask: Any, size: Size) -> bool:
    return isinstance(mask, Tensor) and mask.ndim > len(size)


def _check_axes(head: Tensor, target: Tensor) -> None:
    shapes = f"it has shape {describe(head)} and its target {describe(target)}"
    lacks_channels = target.ndim == head.ndim - 1
    # (B, 1, H, W) against five axes is a 2D label map under stacked heads, not a volume of depth 1.
    flat = lacks_channels and target.shape[1] == 1 and head.shape[2] > 1 and head.ndim > 3
    if head.ndim > 5 or flat or not (lacks_channels or target.ndim == head.ndim):
        raise SupervisionError(
            f"{shapes}, but a head (B, C, *S) needs a target (B, *S) or (B, channels, *S) with the same one to "
            "three spatial axes. Set stack_dim if the head stacks several, or rescale='none' to leave the target."
        )
    if len(head) != len(target):
        raise SupervisionError(
            f"{shapes}: the batch sizes differ. Check the loader, or set stack_dim if the head stacks several."
        )


def _check_mask(head: Tensor, target: Tensor, mask: Any) -> None:
    """Keypoint weights ``(B, K, 1)`` would be stretched into a mask of rows."""
    if isinstance(mask, Tensor) and mask.ndim == head.ndim - 1 and 1 in mask.shape[1:]:
        sizes = zip(mask.shape[1:], head.shape[2:], target.shape[2 - head.ndim :], strict=True)
        if any(mine not in (1, *others) for mine, *others in sizes):
            raise SupervisionError(
                f"its mask {describe(mask)} fits neither it, {describe(head)}, nor its target {describe(target)}. "
                "For a weight per channel, give the mask an axis of size 1 for each spatial one."
            )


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
    if counted.ndim != target.ndim or any(mine not in (1, theirs) for mine, theirs in leading):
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
