"""From a case's image files to the network's input. A checkpoint keeps this, so that prediction reads as training."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from deepsup.recipes._files import is_volume
from deepsup.recipes._pictures import read_image, windowed
from deepsup.recipes._volumes import read_volume, standardised

Numbers = float | Sequence[float] | None


class Reading(NamedTuple):
    """Plain data.

    Attributes:
        channels: Those of each of a case's files. Empty if they are not known.
        is_numbered: The files are named as nnU-Net's channels: ``case_0000``, ``case_0001``.
        keeps_values: A volume is not standardised.
    """

    channels: Sequence[int] = ()
    is_numbered: bool = False
    window: Sequence[float] | None = None
    keeps_values: bool = False
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    @classmethod
    def stated(cls, window: Sequence[float] | None, mean: Numbers, std: Numbers, *, has_transform: bool) -> "Reading":
        """Whoever states anything about a volume's values gets the stored ones."""
        window, means, stds = (None if each is None else _floats(each) for each in (window, mean, std))
        if window is not None and not (len(window) == 2 and window[0] < window[1]):
            raise ValueError(f"data.intensity_window is a low and a high value, as in [-1000,400], not {window}.")
        if (means is None) != (stds is None) or min(stds or [1]) <= 0:
            raise ValueError(f"data.mean and data.std go together, and std is above 0. They are {mean} and {std}.")
        return cls(window=window, keeps_values=has_transform or means is not None, mean=means, std=stds)

    def read(self, files: Sequence[Path]) -> Tensor:
        """``(C, *S)``, before transforms and ``normalised``."""
        if not is_volume(files[0]):
            parts = [read_image(*each, self.window) for each in zip(files, self.channels or [3], strict=True)]
        elif self.window is not None:
            parts = [windowed(read_volume(file), self.window) for file in files]
        elif self.keeps_values:
            parts = [read_volume(file).nan_to_num_(0, 0, 0) for file in files]
        else:
            parts = [standardised(read_volume(file)) for file in files]
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(f"The channels of {files[0]} differ in size. Resample them to one grid.")
        return parts[0] if len(parts) == 1 else torch.cat(parts)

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
