"""Cases that need no files: the drawn scenes in 2D, and a ball and a box among noise in 3D."""

import zlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from deepsup.recipes._scenes import CLASSES, draw_scene

# By the number of spatial axes.
SYNTHETIC_CHANNELS = {2: 3, 3: 1}
SYNTHETIC_NAMES = {2: ("background", *CLASSES), 3: ("background", "ball", "box")}
_COUNTS = {2: {"train": 832, "val": 64, "test": 64}, 3: {"train": 32, "val": 8, "test": 8}}


class SyntheticCases(Dataset[tuple[Tensor, Tensor]]):
    """An image ``(C, *size)`` and its labels, the same for the same split and index."""

    def __init__(self, split: str, size: Sequence[int]) -> None:
        self.split, self.size = split, tuple(size)

    def __len__(self) -> int:
        return _COUNTS[len(self.size)][self.split]

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        if len(self.size) == 3:
            return _draw_volume(index, self.split, self.size)
        scene = draw_scene(index, self.split, max(self.size))
        return scene.image, scene.labels


def _draw_volume(index: int, split: str, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """A ball (1) and a box (2), equally bright on average, so that only shape tells them apart."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{split}/{index}".encode()))
    grid = torch.stack(torch.meshgrid(*(torch.arange(side) + 0.5 for side in size), indexing="ij"), dim=-1)
    clouds = torch.randn(1, 1, 5, 5, 5, generator=generator)
    volume = 0.2 * F.interpolate(clouds, size, mode="trilinear")[0]
    labels = torch.zeros(size, dtype=torch.int64)
    # Each solid has one half of the longest axis to itself, and crosses the middle of the others.
    longest, extent = size.index(max(size)), torch.tensor(size)
    room = min(*size, max(size) / 2)
    for half, kind in enumerate(torch.randperm(2, generator=generator).tolist()):
        draws = torch.rand(5, generator=generator)
        centre = extent / 2 + 0.2 * room * (draws[:3] - 0.5)
        centre[longest] += (half - 0.5) * size[longest] / 2
        offsets = (grid - centre).abs()
        reach = 1.25 * offsets.amax(-1) if kind else offsets.norm(dim=-1)
        distance = reach - room * (0.26 + 0.14 * draws[3])
        volume += (0.8 + 0.6 * draws[4]) * (0.5 - distance).clamp(0, 1)
        labels[distance < 0] = kind + 1
    volume += 0.15 * torch.randn(size, generator=generator)
    return (volume - volume.mean()) / volume.std(), labels
