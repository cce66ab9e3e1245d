"""Whole cases, as training and validation get them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from deepsup import rescale
from deepsup._extras import require
from deepsup.recipes._data._case import Case
from deepsup.recipes._data.files._folders import is_volume
from deepsup.recipes._data.files._volumes import ras_affine
from deepsup.recipes.segmentation._labels._numbering import Numbering
from deepsup.recipes.segmentation._reading import Reading
from deepsup.recipes.segmentation._synthetic import SyntheticCases
from deepsup.recipes.segmentation._transforms import Transforms


class CaseFiles(NamedTuple):
    """``check`` refuses a case whose files don't fit, unless all have been checked."""

    cases: Sequence[Case]
    numbering: Numbering
    check: Callable[[Case], None] | None
    as_format_1: bool


class _Case(NamedTuple):
    # A spawned worker would hold a file descriptor open for each tensor; arrays are simply copied.
    image: np.ndarray
    labels: np.ndarray
    affine: np.ndarray | None


class Cases(Dataset[tuple[Tensor, Tensor]]):
    """An image ``(C, *S)`` and its labels. Outside training, the labels keep their own grid.

    Args:
        augment: For training, and ``None`` for the other splits.

    Attributes:
        with_spacing: A volume's labels are a ``MetaTensor`` of MONAI's, which knows the size of its voxels.
    """

    def __init__(
        self, source: CaseFiles | SyntheticCases, reading: Reading, transform: Transforms, augment: Transforms | None
    ) -> None:
        self.source, self.reading, self.transform, self.augment = source, reading, transform, augment
        self.with_spacing = False
        self._kept: list[_Case] | None = None

    def keep(self) -> None:
        """Read all cases at once. On one thread, as the user's transforms may have a state."""
        self._kept = [self._prepared(index) for index in range(len(self))]

    def __len__(self) -> int:
        return len(self.source.cases if isinstance(self.source, CaseFiles) else self.source)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        case = self._prepared(index) if self._kept is None else self._kept[index]
        image, labels = torch.from_numpy(case.image), torch.from_numpy(case.labels)
        if self.augment is not None:
            image, labels = self.augment.of_both(image, labels, case.affine)
        elif self.with_spacing and case.affine is not None:
            labels = require("monai.data", "recipes").MetaTensor(labels, torch.from_numpy(case.affine))
        return self.reading.normalised(image), labels

    def file_of(self, index: int) -> Path | None:
        return self.source.cases[index].images[0] if isinstance(self.source, CaseFiles) else None

    def _prepared(self, index: int) -> _Case:
        own_affine = affine = None
        if isinstance(self.source, CaseFiles):
            case = self.source.cases[index]
            if self.source.check is not None:
                self.source.check(case)
            image = self.reading.read(case.images, as_format_1=self.source.as_format_1)
            image, affine = self.reading.resampled(image, case.images[0])
            labels = self.source.numbering.read(case.labels)
            own_affine = ras_affine(case.images[0]) if is_volume(case.labels) else None
        else:
            image, labels = self.source[index]
        if self.augment is None:
            return _Case(self.transform.of_image(image, affine).numpy(), labels.numpy(), own_affine)
        labels = rescale(labels, image.shape[1:], "nearest")
        image, moved = self.transform.of_both(image, labels, affine)
        if affine is not None:
            affine = affine * [*np.divide(labels.shape, moved.shape), 1]
        return _Case(image.numpy(), moved.numpy(), affine)
