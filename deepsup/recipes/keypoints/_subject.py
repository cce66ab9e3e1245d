"""What every reader of keypoints gives."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from deepsup.recipes.keypoints._window import Window


@dataclass(frozen=True)
class Subject:
    """One labelled animal, person or thing: ``(K, 2)`` points in the image's pixels, NaN where unlabelled."""

    path: Path
    window: Window
    points: Tensor
