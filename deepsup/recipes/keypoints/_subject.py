"""What every reader of keypoints gives, and what it checks."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from deepsup.recipes.keypoints._window import Window

Point = tuple[float, float]
_OVERHANG = 0.1  # annotators do click a little outside the frame


class Subject(NamedTuple):
    """One labelled animal, person or thing.

    Attributes:
        size: The height and width at which its image was labelled.
        points: Those that are labelled, by name, in the image's pixels.
    """

    size: tuple[int, int]
    window: Window
    points: dict[str, Point]  # a tensor would cost a file descriptor for each subject in spawned workers

    @classmethod
    def whole(cls, height: int, width: int, points: Mapping[str, Point]) -> "Subject":
        labelled = {name: points[name] for name in sorted(points) if not math.isnan(points[name][0])}
        return cls((height, width), Window.around(0, 0, width, height), labelled)


def checked_point(x: float, y: float, width: int, height: int, place: str) -> Point:
    """A point in or near the image, or NaN for −1, −1, which is how some tools write "unlabelled"."""
    if x == y == -1:
        return math.nan, math.nan
    if abs(x / width - 0.5) > 0.5 + _OVERHANG or abs(y / height - 0.5) > 0.5 + _OVERHANG:
        raise ValueError(
            f"{place}: ({x:g}, {y:g}) is outside the image, which is {width}×{height}. "
            "Use the image as it was labelled, or correct the label."
        )
    return x, y


def refuse_fractions(file: Path, subjects: Iterable[Subject]) -> None:
    largest = [max(point) for subject in subjects for point in subject.points.values()]
    if largest and max(largest) <= 1 + _OVERHANG:
        raise ValueError(
            f"{file} has no coordinate above {max(largest):g}: they look like fractions of the image. "
            "Multiply x by the image's width and y by its height."
        )
