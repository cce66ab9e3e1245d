"""Whether a head, its target and its mask fit each other, and the fix where they don't."""

from typing import Any

from torch import Tensor

from .._errors import SupervisionError, describe, listing
from .._nested import items_of
from .._traits import Traits, loss_name

Shape = tuple[int, ...]

CLASSES_LAST = "The classes seem to be on the last axis. Give the criterion, or the Term, class_dim=-1."


def check_target(traits: Traits, shape: Shape, target: Any, stack: tuple[int, int] | None) -> None:
    """Refuse a target that one of torch's losses would broadcast or misread against a head of this shape."""
    if not traits.takes_labels and not traits.takes_same_shape:
        return
    if not isinstance(target, Tensor):
        raise SupervisionError(
            f"{loss_name(traits.loss)} needs a tensor as its target, but got {describe(target)}. {choose_one(target)}"
        )
    expected = shape
    if traits.takes_labels:
        if len(shape) < 2:
            return
        if not (target.is_floating_point() and target.ndim == len(shape) and target.shape[1] != 1):
            expected = (shape[0], *shape[2:])
        if shape[1] == 1:
            raise SupervisionError(
                f"it has one channel, {shape}, so {loss_name(traits.loss)} is always 0. "
                "Give it a channel per class, or use BCEWithLogitsLoss."
            )
    if target.shape != expected:
        raise SupervisionError(
            f"it has shape {shape}, so {loss_name(traits.loss)} needs a target of shape {expected}, "
            f"but got {describe(target)}. {_fix(shape, expected, tuple(target.shape), stack)}"
        )


def check_axes(head: Tensor, target: Tensor, stack: tuple[int, int] | None) -> None:
    """Refuse a target that can't be resized to this head, whatever the loss."""
    if not _same_axes(head.shape, target.shape):
        fix = "Set stack_dim if the head stacks several, or rescale='none' to leave the target."
        raise SupervisionError(
            f"it has shape {describe(head)} and its target {describe(target)}, but a head (B, C, *S) needs a target "
            "(B, *S) or (B, channels, *S) with the same one to three spatial axes. "
            + (_STACKED_TARGET if stack and target.ndim > head.ndim else fix)
        )
    if head.shape[0] != target.shape[0]:
        raise SupervisionError(
            f"it has shape {describe(head)} and its target {describe(target)}: the batch sizes differ. "
            + (_STACKED_TARGET if stack else "Check the loader, or set stack_dim if the head stacks several.")
        )


def check_mask(head: Tensor, target: Tensor, mask: Any) -> None:
    """Keypoint weights ``(B, K, 1)`` would be stretched into a mask of rows."""
    if isinstance(mask, Tensor) and mask.ndim == head.ndim - 1 and 1 in mask.shape[1:]:
        sizes = zip(mask.shape[1:], head.shape[2:], target.shape[2 - head.ndim :], strict=True)
        if any(length not in (1, *others) for length, *others in sizes):
            raise SupervisionError(
                f"its mask {describe(mask)} fits neither it, {describe(head)}, nor its target {describe(target)}. "
                "For a weight per channel, give the mask an axis of size 1 for each spatial one."
            )


def element_mask(traits: Traits, shape: Shape, mask: Any) -> Tensor:
    """The mask for a loss of torch's, with the axes of a head of this shape."""
    fitted = mask.unsqueeze(1) if isinstance(mask, Tensor) and 0 < mask.ndim == len(shape) - 1 else mask
    full = (shape[0], 1, *shape[2:]) if traits.takes_labels else shape
    if not (isinstance(fitted, Tensor) and fitted.ndim == len(full)) or any(
        length not in (1, whole) for length, whole in zip(fitted.shape, full, strict=True)
    ):
        raise SupervisionError(
            f"it has shape {shape}, so {loss_name(traits.loss)} needs a mask of shape {full}, or one without axis 1, "
            f"but got {describe(mask)}. Any axis may have size 1. If the channels come last, set class_dim=-1."
        )
    return fitted


def accepts(traits: Traits, shape: Shape, target: Tensor, *, resized: bool) -> bool:
    """Whether the loss takes a head of this shape with this target, as far as shapes and dtypes tell."""
    if len(shape) < 2 or shape[:1] != target.shape[:1] or not _same_axes(shape, target.shape):
        return not traits.takes_labels and target.shape == shape
    if not resized and target.shape[target.ndim - len(shape) + 2 :] != shape[2:]:
        return False
    channels = target.shape[1] if target.ndim == len(shape) else None
    if traits.takes_same_shape:
        return channels == shape[1]
    if traits.takes_labels:
        return shape[1] > 1 and channels == (shape[1] if target.is_floating_point() else None)
    if traits.is_ours:
        return channels == shape[1] or (channels in (None, 1) and (shape[1] > 1) == (traits.activation == "softmax"))
    return channels in (None, 1, shape[1])


def has_classes_last(head: Any, targets: list[Tensor]) -> bool:
    """Whether some labels fit the head with its classes last, and none with its classes first."""
    shapes = {target.shape for target in targets if not target.is_floating_point()}
    if not isinstance(head, Tensor) or head.ndim < 3:
        return False
    shifted = (*head.shape[:-2], head.shape[-2] - 1)  # a causal model's next tokens
    return not shapes.isdisjoint([head.shape[:-1], shifted]) and head.shape[:1] + head.shape[2:] not in shapes


def choose_one(targets: Any) -> str:
    """The fix where a loss needs one tensor, and got ``targets``."""
    keys = [key for key, _ in items_of(targets) or ()]
    if not keys:
        return "Put the target into the batch, or choose one with target=."
    return f"Choose one of {listing(keys)} with target=, or set rescale='given' if there is one for each head."


_STACKED_TARGET = "If the target is stacked like the heads, give one copy of it, or set rescale='given'."


def _same_axes(head: Shape, target: Shape) -> bool:
    lacks_channels = len(target) == len(head) - 1
    # (B, 1, H, W) against five axes is a 2D label map under stacked heads, not a volume of depth 1.
    flat = lacks_channels and len(head) > 3 and target[1] == 1 and head[2] > 1
    return len(head) <= 5 and not flat and (lacks_channels or len(target) == len(head))


def _fix(head: Shape, expected: Shape, found: Shape, stack: tuple[int, int] | None) -> str:
    if stack and len(found) > len(expected) and (stack[0] != 1 or found[1] != 1):
        return _STACKED_TARGET
    if expected[:1] != found[:1]:
        return "The batch sizes differ: check the loader, or set stack_dim if the head stacks several."
    if found == head[:-1] and len(expected) < len(head):
        return CLASSES_LAST
    if len(expected) > len(found):
        return "Add the channel axis with target.unsqueeze(1)."
    if len(expected) < len(found):
        return "Remove the channel axis with target.squeeze(1); labels must also be int64."
    if len(expected) == len(head) and expected[1] != found[1]:
        return "The channel counts differ: change the head's output channels, or choose another target=."
    return "The sizes differ: set rescale= to a mode that resizes the target."
