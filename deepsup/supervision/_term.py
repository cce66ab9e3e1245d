"""One loss, and which heads, target and weights it goes with."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ._errors import SupervisionError, describe, listing
from ._patterns import Patterns, as_patterns
from ._rescale import MODES, Size
from ._weights import Weights, WeightSpec

Choice = str | int | Callable[[Any, Any], Any] | None
Mode = str | Callable[[Tensor, Size], Tensor]

_TERM_MODES = ("auto", *MODES, "output", "given", "none")


class Term(nn.Module):
    """A loss on some of the heads.

    Args:
        loss: Any callable ``(head, target) -> scalar``. It may return ``(scalar, {name: scalar})``; the parts
            are only logged. Its attributes ``rescale`` and ``ignore_index`` are honoured.
        heads: A pattern or a list of them. One that stops at a container hands it to the loss whole.
        exclude: Patterns of heads to leave out.
        target: A key or index into the targets, or a callable ``(outputs, targets)``, whose result is detached.
        mask: Like ``target``. It reaches the loss as ``mask=``.
        weights: A number; ``"equal"``, ``"halving"``, ``"monai"`` or ``"nnunet"``; a list, flat or nested; a dict
            ``{pattern: weight}``; or a callable with a parameter ``heads`` that returns a list. A single
            weight may be a callable of training progress.
        rescale: A mode of :func:`rescale`; ``"auto"``, ``"output"``, ``"given"``, ``"none"``; or a callable
            ``(target, size)``.
        stack_dim: The axis on which each chosen tensor stacks several heads.
        per_sample: Call the loss on one sample at a time, and take the mean.
        name: A prefix for this term's entries in a breakdown, so that two terms can share a head.

    >>> term = Term(nn.L1Loss(), heads="depth/*", target="depth", rescale="area", weights="halving")
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        *,
        heads: Patterns = "**",
        exclude: Patterns = (),
        target: Choice = None,
        mask: Choice = None,
        weights: WeightSpec = "equal",
        rescale: Mode = "auto",
        stack_dim: int | None = None,
        per_sample: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(loss, type):
            raise SupervisionError(f"The loss is the class {loss.__name__}. Call it: {loss.__name__}().")
        if not callable(loss):
            raise SupervisionError(f"A loss must be a callable (head, target), but got {describe(loss)}.")
        if mask is not None and not _takes_mask(loss):
            raise SupervisionError(
                f"The term has a mask, but {loss_name(loss)} takes no mask= argument. "
                "Use a loss from deepsup.losses, or a function (head, target, mask)."
            )
        if stack_dim is not None and type(stack_dim) is not int:
            raise SupervisionError(f"stack_dim must be an axis such as 0 or 1, but got {stack_dim!r}.")
        self.loss = loss
        self._heads = as_patterns(heads, "heads")
        self._exclude = as_patterns(exclude, "exclude")
        self._target = target
        self._mask = mask
        self._weights = Weights(weights)
        self._rescale = _checked(rescale)
        self._stack_dim = stack_dim
        self._per_sample = per_sample
        self._prefix = "" if name is None else f"{name}/"

    def extra_repr(self) -> str:
        return f"heads={list(self._heads)}"

    def _mode(self, ndim: int) -> Mode:
        """How the target meets a head with this many axes."""
        mode = self._rescale
        if mode == "auto":
            mode = _checked(getattr(self.loss, "rescale", None) or "auto")
        if mode == "auto":
            return "nearest" if ndim >= 4 else "none"  # (B, T, C) is no image
        return mode if ndim >= 3 or mode == "given" else "none"


def loss_name(loss: Any) -> str:
    return getattr(loss, "__name__", type(loss).__name__)


def _checked(mode: Any) -> Mode:
    if not callable(mode) and mode not in _TERM_MODES:
        raise SupervisionError(
            f"Unknown rescale mode {mode!r}. Use one of {listing(_TERM_MODES)}, or a callable (target, size)."
        )
    return mode  # type: ignore[no-any-return]


def _takes_mask(loss: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).parameters
    except (TypeError, ValueError):
        return True  # the call itself will tell
    return "mask" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
