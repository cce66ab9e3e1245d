"""The one error of this package, and the wording that its messages share."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

_NAMES_SHOWN = 30


class SupervisionError(ValueError):
    """A mistake in heads, targets or weights. The message names the head, what came, and the fix."""


class NotYetKnown(SupervisionError):
    """An eval-mode output that can only be scored once a training step has shown all heads."""


def listing(names: Iterable[object]) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    if len(quoted) > _NAMES_SHOWN:
        quoted[_NAMES_SHOWN:] = [f"and {len(quoted) - _NAMES_SHOWN} more"]
    return ", ".join(quoted) or "none"


def describe(value: Any) -> str:
    """A tensor's shape, or else the value's type."""
    return str(tuple(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
