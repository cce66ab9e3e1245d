"""From a case's image files to the network's input. A checkpoint keeps this, so that prediction reads as training."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deepsup.recipes._data.files._folders import is_volume
from deepsup.recipes._data.files._images import read_image, windowed
from deepsup.recipes._data.files._volumes import MAX_VOXELS, ras_affine, read_volume, spacing_of, standardised

Numbers = float | Sequence[float] | None


class Reading(NamedTuple):
    """How a case's images are read and prepared, as plain data.

    Attributes:
        channels: Those of each of a case's files. Empty if they are not known.
        is_numbered: The files are named as nnU-Net's channels: ``case_0000``, ``case_0001``.
        standardize: Each channel of a volume is brought to mean 0 and deviation 1.
        spacing: The millimetres that a volume's voxels are resampled to.
    """

    channels: Sequence[int] = ()
    is_numbered: bool = False
    window: Sequence[float] | None = None
    standardize: bool = True
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    spacing: Sequence[float] | None = None

    @classmethod
    def stated(cls, window: Sequence[float] | None, mean: Numbers, std: Numbers) -> "Reading":
        """The reading for these settings. A window or a mean turns standardising off."""
        window, means, stds = (None if each is None else _floats(each) for each in (window, mean, std))
        if window is not None and not (len(window) == 2 and window[0] < window[1]):
            raise ValueError(f"data.intensity_window is a low and a high value, as in [-1000,400], not {window}.")
        if (means is None) != (stds is None) or min(stds or [1]) <= 0:
            raise ValueError(f"data.mean and data.std go together, and std is above 0. They are {mean} and {std}.")
        return cls(window=window, standardize=window is None and means is None, mean=means, std=stds)

    def read(self, files: Sequence[Path], *, as_format_1: bool = False) -> Tensor:
        """``(C, *S)``, before ``resampled``, transforms and ``normalised``."""
        if is_volume(files[0]):
            parts = [self._volume(file) for file in files]
        else:
            pairs = zip(files, self.channels or [3], strict=True)
            parts = [read_image(*each, self.window, as_format_1=as_format_1) for each in pairs]
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(f"The channels of {files[0]} differ in size. Resample them to one grid.")
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def resampled(self, image: Tensor, file: Path) -> tuple[Tensor, np.ndarray | None]:
        """A volume at ``spacing``, over the same extent, with its new affine. A 2D image stays as it is."""
        if not is_volume(file):
            return image, None
        affine, before = ras_affine(file), image.shape[1:]
        if self.spacing is None:
            return image, affine
        size = [max(round(side), 1) for side in (spacing_of(affine) * before / self.spacing).tolist()]
        if len(image) * math.prod(size) > MAX_VOXELS:
            raise ValueError(
                f"{file} has the spacing {spacing_of(affine).tolist()}, so at {list(self.spacing)} its size would be "
                f"{size}. Correct its header, or set a coarser data.spacing."
            )
        if size != list(before):
            image = F.interpolate(image[None], size, mode="trilinear")[0]
        return image, affine * [*np.divide(before, size), 1]

    def _volume(self, file: Path) -> Tensor:
        voxels = read_volume(file) if self.window is None else windowed(read_volume(file), self.window)
        return standardised(voxels) if self.standardize else voxels.nan_to_num_(0, 0, 0)

    def normalised(self, image: Tensor) -> Tensor:
        if self.mean is None or self.std is None:
            return image
        if not {len(self.mean), len(self.std)} <= {1, len(image)}:
            raise ValueError(
                f"data.mean and data.std need one number, or one for each of the {len(image)} channels. "
                f"They are {list(self.mean)} and {list(self.std)}."
            )
        mean, std = (image.new_tensor(each).view(-1, *[1] * (image.ndim - 1)) for each in (self.mean, self.std))
        return (image - mean).div_(std)


def _floats(numbers: float | Sequence[float]) -> list[float]:
    return [float(number) for number in torch.as_tensor(numbers, dtype=torch.float64).flatten()]
