"""What every reader of keypoints gives, and what it checks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from deepsup.recipes.keypoints._window import Window

Point = tuple[float, float]
_OVERHANG = 0.1  # people do click a little outside the frame


@dataclass(frozen=True)
class Subject:
    """One labelled animal, person or thing: its points in the image's pixels, NaN where unlabelled."""

    path: Path
    window: Window
    points: tuple[Point, ...]  # a tensor would cost a file descriptor for each subject in spawned workers

    @property
    def labelled(self) -> list[Point]:
        return [point for point in self.points if not math.isnan(point[0])]


def checked_point(x: float, y: float, width: int, height: int, place: str) -> Point:
    """A point in or near the image, or NaN for −1, −1, which is how some tools write "unlabelled"."""
    if x == y == -1:
        return math.nan, math.nan
    if abs(x / width - 0.5) > 0.5 + _OVERHANG or abs(y / height - 0.5) > 0.5 + _OVERHANG:
        raise ValueError(
            f"{place}: ({x:g}, {y:g}) is outside the image, which is {width}×{height}. "
            "Use the image as it was labelled, or mend the label."
        )
    return x, y


def refuse_fractions(file: Path, subjects: Iterable[Subject]) -> None:
    largest = [max(point) for subject in subjects for point in subject.labelled]
    if largest and max(largest) <= 1 + _OVERHANG:
        raise ValueError(
            f"{file} has no coordinate above {max(largest):g}: they look like fractions of the image. "
            "Multiply x by the image's width and y by its height."
        )
