"""Bring a target and its mask into one form, ``(B, C, N)`` with N pixels, or say why they don't fit."""

from typing import Any

import torch
from torch import Tensor

from ..supervision._errors import SupervisionError, describe
from ..supervision._nested import bare
from ..supervision._rescale import can_hold
from ..supervision.scoring._shapes import choose_one
from ._values import ValueCheck

_WIDENED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}


def flat(tensor: Tensor) -> Tensor:
    """``(B, C, *S)`` as ``(B, C, N)``: a view, for a channels-last tensor too."""
    return tensor.flatten(2) if tensor.ndim > 2 else tensor.unsqueeze(2)


def sum_dtype(head: Tensor) -> torch.dtype:
    """The dtype that a loss computes in: at least float32."""
    return torch.float64 if head.dtype == torch.float64 else torch.float32


def fit_target(head: Tensor, target: Any, *, labels: bool = False, advice: str = "") -> Tensor:
    """The target as ``(B, C, N)``; with ``labels``, a label map fits too, and comes as ``(B, 1, N)``."""
    if not isinstance(head, Tensor) or not head.is_floating_point() or head.ndim < 2:
        found = f"{head.dtype} {describe(head)}" if isinstance(head, Tensor) else describe(head)
        raise SupervisionError(
            f"The head must be one floating-point tensor (B, C, *S), but is {found}. "
            "For several heads, wrap the loss in DeepSupervisionLoss."
        )
    if not isinstance(target, Tensor):
        raise SupervisionError(f"The target must be a tensor, but is {describe(target)}. {choose_one(target)}")
    batch, channels, *size = head.shape
    shapes = [(batch, channels, *size)]
    if labels or channels == 1:
        shapes += [(batch, 1, *size), (batch, *size)]
    if tuple(target.shape) not in shapes:
        raise SupervisionError(
            f"A head of shape {describe(head)} needs a target of shape "
            f"{' or '.join(dict.fromkeys(map(str, shapes)))}, but got {describe(target)}. " + _fix(head, target, advice)
        )
    _same_device(head, target, "target")
    if target.dtype in _WIDENED:  # as 16-bit label files give; torch can hardly compute with them
        target = target.to(_WIDENED[target.dtype])
    return flat(bare(target) if target.ndim == head.ndim else bare(target).unsqueeze(1))


def fit_mask(head: Tensor, mask: Any, check: ValueCheck) -> Tensor | None:
    """The mask as weights ``(B, C or 1, N or 1)``."""
    if mask is None:
        return None
    found = describe(mask)
    if isinstance(mask, Tensor) and mask.ndim == head.ndim - 1 and not _names_channels(head, mask):
        mask = mask.unsqueeze(1)
    if not (
        isinstance(mask, Tensor)
        and mask.ndim == head.ndim
        and all(length in (1, full) for length, full in zip(mask.shape, head.shape, strict=True))
    ):
        raise SupervisionError(
            f"A head of shape {describe(head)} needs a mask of that shape, or one without the channel axis, "
            f"but got {found}. Any axis may have size 1: {(*head.shape[:2], *[1] * (head.ndim - 2))} "
            "masks whole channels."
        )
    _same_device(head, mask, "mask")
    weight = bare(mask).to(sum_dtype(head))
    if mask.dtype != torch.bool:
        check.weights(weight)
    size = weight.shape[2:] if all(length == 1 for length in weight.shape[2:]) else head.shape[2:]
    return flat(weight.expand(head.shape[0], -1, *size))


def drop_uncounted(
    target: Tensor, weight: Tensor | None, ignore_index: int | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Give ignored pixels weight 0, and zero the target wherever the weight is, so that NaN may be there."""
    keep = None if weight is None else weight != 0
    if keep is not None and keep.shape[1] > target.shape[1]:
        keep = keep.any(1, keepdim=True)
    if ignore_index is not None and can_hold(target.dtype, ignore_index):
        labelled = target != ignore_index
        keep = labelled if keep is None else keep & labelled
        weight = labelled.to(dtype) if weight is None else weight * labelled
    if keep is None:
        return target, None
    return torch.where(keep, target, target.new_zeros(())), weight


def counted(target: Tensor, weight: Tensor | None) -> Tensor:
    """The weight of all of a sample's elements, ``(B, 1, 1)``."""
    batch, channels, pixels = target.shape
    if weight is None:
        return target.new_full((batch, 1, 1), channels * pixels)
    return weight.expand(-1, channels, -1).sum((1, 2), keepdim=True) * (pixels if weight.shape[2] == 1 else 1)


def _names_channels(head: Tensor, mask: Tensor) -> bool:
    """Whether a mask is ``(B, C, 1)`` for an image, which would pass for rows when there are C of those."""
    return mask.ndim > 2 and mask.shape[1] == head.shape[1] > 1 and mask.shape[2:].numel() == 1 < head.shape[3]


def _fix(head: Tensor, target: Tensor, advice: str) -> str:
    if target.shape[:1] != head.shape[:1] or head.ndim > target.ndim + 1:
        return "Both start with the batch axis; if the head is a stack of heads, set stack_dim."
    if target.shape == head.shape[:-1]:
        return "If the classes are on the last axis, as for tokens, give the criterion class_dim=-1."
    if target.ndim > head.ndim:
        return "If the head has no channel axis, give it one with unsqueeze(1)."
    if target.shape[target.ndim - head.ndim + 2 :] != head.shape[2:]:
        return "DeepSupervisionLoss resizes targets (see rescale); if the head is a stack, set stack_dim."
    return advice or "Give the head as many channels as the target."


def _same_device(head: Tensor, other: Tensor, name: str) -> None:
    if other.device != head.device:
        raise SupervisionError(f"The head is on {head.device} and the {name} on {other.device}: move it.")
