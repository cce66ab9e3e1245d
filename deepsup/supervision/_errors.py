"""The error and the warning of this package, and the wording that their messages share."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

_NAMES_SHOWN = 30

Warn = Callable[[str], None]


class SupervisionError(ValueError):
    """A mistake in heads, targets or weights. The message names the head, what came, and the fix."""


class SupervisionWarning(UserWarning):
    """A result that rests on a guess. The message names the argument that settles it.

    A correct program gets none, so it is safe to turn into an error:
    ``warnings.simplefilter("error", deepsup.SupervisionWarning)``.
    """


class NotYetKnown(SupervisionError):
    """An eval-mode output that can only be scored once a training step has shown all heads."""


class WarnOnce:
    """Gives each message as a :class:`SupervisionWarning`, the first time that it comes."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._said:
            warnings.warn(message, SupervisionWarning, stacklevel=2)
            self._said.add(message)  # afterwards, so that a warning made an error is raised every time


def unsaid(message: str) -> None:
    """In place of a :class:`WarnOnce`, where a guess has no consequence."""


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


def refuse_assignment(owner: object, name: str, fix: str, *, is_common_name: bool = False) -> None:
    """From ``__setattr__``: refuse to set a constructor's argument afterwards, where nothing would read it.

    A subclass may have an attribute of that name, and so may any object if the name is a common one. There it is a
    warning, and none if the object sets it on itself or has it already.
    """
    message = f"{type(owner).__name__} reads {name}= once, when it is made. {fix}"
    if type(owner).__module__.startswith("deepsup.") and not is_common_name:
        raise AttributeError(message)
    caller = inspect.currentframe()
    while caller is not None and caller.f_code.co_name in ("refuse_assignment", "__setattr__"):
        caller = caller.f_back
    if not hasattr(owner, name) and (caller is None or caller.f_locals.get("self") is not owner):
        warnings.warn(message, SupervisionWarning, stacklevel=3)
