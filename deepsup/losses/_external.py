"""Losses whose value and gradient are computed outside autograd."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..supervision._errors import SupervisionError, describe, listing
from ..supervision._known_gradient import KnownGradient
from ..supervision._nested import is_listed, items_of, map_tensors, tensors_in, widen
from ..supervision._tree import is_head

_FIRST_ORDER = "An ExternalLoss has no second derivative. Write that loss in torch."


class ExternalLoss(nn.Module):
    """A loss computed in NumPy, whose gradient joins the step's one backward.

    Args:
        fn: ``fn(head, target)`` returns ``(value, gradient)``. It gets copies, as NumPy arrays of at least
            float32, and a container of them where the term's pattern stops at a container; the gradient has the
            head's structure and shapes. A term's mask arrives as ``mask=``. In validation the value alone will do.

    >>> loss = ExternalLoss(lambda head, target: (((head - target) ** 2).sum(), 2 * (head - target)))
    >>> head = torch.ones(2, requires_grad=True)
    >>> loss(head, torch.zeros(2)).backward()
    >>> head.grad
    tensor([2., 2.])
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(fn):
            raise SupervisionError(f"ExternalLoss needs a function (head, target), but got {describe(fn)}.")
        self.fn = fn
        self.rescale = getattr(fn, "rescale", None)
        self.ignore_index = getattr(fn, "ignore_index", None)

    def forward(self, head: Any, target: Any = None, mask: Any = None) -> Tensor:
        options = {} if mask is None else {"mask": map_tensors(_as_array, mask)}
        result = self.fn(map_tensors(_as_array, head), map_tensors(_as_array, target), **options)
        value, gradient = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        heads = list(filter(is_head, tensors_in(head)))
        if isinstance(value, tuple | list | Mapping) or value is None or np.size(value) != 1:
            raise SupervisionError(
                f"the ExternalLoss must return (value, gradient) with one number as its value, but the value is "
                f"{describe(value)} of size {np.size(np.asarray(value, dtype=object))}. Sum or average it."
            )
        loss = widen(heads[0].new_empty(0)).new_tensor(np.asarray(value).item())
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in heads)):
            return loss
        joined: Tensor = KnownGradient.apply(loss, list(_gradients(head, gradient, "")), _FIRST_ORDER, *heads)
        return joined


def _as_array(tensor: Tensor) -> Any:
    return widen(tensor).numpy(force=True).copy()


def _gradients(head: Any, gradient: Any, place: str) -> Iterator[Tensor]:
    """The gradient of each floating-point tensor in ``head``, checked against it."""
    whose = f"the ExternalLoss's gradient{f' for {place!r}' if place else ''}"
    if is_head(head):
        if gradient is None or items_of(gradient) is not None or np.shape(gradient) != head.shape:
            found = describe(gradient) if gradient is None or items_of(gradient) is not None else np.shape(gradient)
            found = "missing" if gradient is None else found
            raise SupervisionError(
                f"{whose} must be an array of shape {describe(head)}, but is {found}. "
                "Return (value, gradient) with a derivative for each element."
            )
        dtype = torch.promote_types(head.dtype, torch.float32)
        tensor = torch.from_numpy(np.array(gradient, order="C")).to(dtype)  # a copy: fn may reuse its buffer
        if not tensor.isfinite().all():
            raise SupervisionError(f"{whose} is not finite. Look for a division by 0, or a log or exp out of range.")
        yield tensor.to(head.device)
    elif any(map(is_head, tensors_in(head))):
        items, given = dict(items_of(head) or ()), items_of(gradient)
        if isinstance(head, tuple) and is_listed(gradient) and len(gradient) == len(items):  # a named tuple too
            given = list(zip(items, gradient, strict=True))
        needed = [key for key, item in items.items() if any(map(is_head, tensors_in(item)))]
        found_items = dict(given or ())
        if not set(needed) <= found_items.keys() <= items.keys():
            found = describe(gradient) if given is None else f"one with {listing(found_items)}"
            raise SupervisionError(
                f"{whose} must be a container with {listing(needed)}, like the head, but is {found}. "
                "Return it in the head's structure."
            )
        for key in needed:
            yield from _gradients(items[key], found_items[key], f"{place}/{key}" if place else str(key))
