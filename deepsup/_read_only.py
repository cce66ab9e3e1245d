"""Constructors' arguments as read-only properties."""

from collections.abc import Iterable
from functools import partial
from typing import Any


def read_only(cls: type, names: Iterable[str]) -> None:
    """Make these attributes read-only: they are used once, so setting them later would change nothing.

    The constructor stores them with ``vars(self).update``. A subclass may assign the same object again.
    """
    for name in names:
        setattr(cls, name, property(partial(_get, name), partial(_refuse, name), doc="As given. Read-only."))


def _get(name: str, owner: object) -> Any:
    if name not in vars(owner):
        raise AttributeError(name)
    return vars(owner)[name]


def _refuse(name: str, owner: object, value: Any) -> None:
    if vars(owner).setdefault(name, value) is not value:
        raise AttributeError(f"{type(owner).__name__} reads {name}= once, when it is made. Make a new one.")
