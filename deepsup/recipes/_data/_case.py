"""What every reader lists."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

HELD_OUT = ("val", "test")


class Case(NamedTuple):
    """One image with its labels.

    Attributes:
        name: The path of its first image, from the root.
        images: Several where each channel is a file.
        labels: A file, a class's name, or annotations that JSON can hold.
        split: A reader sets it only where the data set states one.
        group: Cases that belong on one side of a split, such as a patient's slices.
        alias: What else a list may call it: the part of the name that the image shares with its labels.
        row: Its cells in a CSV file, by the column's name in lower case.
    """

    name: str
    images: tuple[Path, ...]
    labels: Any
    split: str | None = None
    group: str | None = None
    alias: str = ""
    row: Mapping[str, str] | None = None

    @property
    def is_held_out(self) -> bool:
        return self.split in HELD_OUT


class Listing(NamedTuple):
    """Cases, and the classes or keypoints that their labels name."""

    cases: list[Case]
    names: Sequence[str] = ()


def in_order(cases: Iterable[Case]) -> list[Case]:
    """The cases sorted by path, folder by folder."""
    return sorted(cases, key=lambda case: case.images[0].parts)


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the garbage collector, which would take a third of the time while many cases are made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
