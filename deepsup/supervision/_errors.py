"""The error and the warning of this package, and the wording that their messages share."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

_NAMES_SHOWN = 30

Warn = Callable[[str], None]


class SupervisionError(ValueError):
    """A mistake in heads, targets or weights. The message names the head, what was found, and the fix."""


class SupervisionWarning(UserWarning):
    """Something odd that leaves every number right, such as a head that nothing learns from."""


class NotYetKnown(SupervisionError):
    """An eval-mode output that can only be scored once a training step has shown all heads."""


class WarnOnce:
    """Gives each message as a :class:`SupervisionWarning`, the first time that it comes."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            warnings.warn(message, SupervisionWarning, stacklevel=2)
            self._given.add(message)  # afterwards, so that a warning made an error is raised every time


def listing(names: Iterable[object]) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    if len(quoted) > _NAMES_SHOWN:
        quoted[_NAMES_SHOWN:] = [f"and {len(quoted) - _NAMES_SHOWN} more"]
    return ", ".join(quoted) or "none"


def first_line(error: BaseException) -> str:
    """Another library's error, short enough for a sentence of ours."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '').rstrip('.')}"


def describe(value: Any) -> str:
    """A tensor's shape, or else the value's type."""
    return str(tuple(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
