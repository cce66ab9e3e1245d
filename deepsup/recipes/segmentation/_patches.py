"""Training examples of one size, cut from cases of any size."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from deepsup.recipes.segmentation._cases import Cases

# A small lesion in a large scan would otherwise be in hardly any patch.
_FOREGROUND_SHARE = 1 / 3
# Interpolation blurs, so the network must also see enough patches as sharp as those it will be asked about.
_WARPED_SHARE = 0.4


class RandomPatches(Dataset[tuple[Tensor, Tensor]]):
    """One patch of each case, drawn afresh each time, then warped and mirrored at random.

    Beyond a case's border the image is 0, and the labels are ``ignore_index`` or else background.
    """

    def __init__(
        self,
        cases: Dataset[tuple[Tensor, Tensor]],
        size: Sequence[int],
        *,
        flip_axes: Sequence[int] = (),
        warp: float = 0.0,
        ignore_index: int | None = None,
    ) -> None:
        self.cases, self.size, self.flip_axes, self.warp = cases, size, flip_axes, warp
        self.outside = ignore_index or 0

    def __len__(self) -> int:
        return len(self.cases)  # type: ignore[arg-type]

    def file_of(self, index: int) -> Path | None:
        return self.cases.file_of(index) if isinstance(self.cases, Cases) else None

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, labels = self.cases[index]
        warped = self.warp > 0 and bool(torch.rand(()) < _WARPED_SHARE)
        margin = math.ceil(self.warp * sum(self.size) / 2) if warped else 0
        # Padding by a negative amount crops. It lists the last axis first.
        pads: list[int] = []
        for start, have, want in zip(self._corner(labels), labels.shape, self.size, strict=True):
            pads = [margin - start, start + want + margin - have, *pads]
        image, labels = F.pad(image, pads), F.pad(labels, pads, value=self.outside)
        if warped:
            image, labels = self._warp(image, labels)
        axes = [axis - labels.ndim for axis in self.flip_axes if torch.rand(()) < 0.5]
        return image.flip(axes), labels.flip(axes)

    def _corner(self, labels: Tensor) -> list[int]:
        """Where the patch starts: inside the case, or around it on an axis where the case is shorter."""
        slack = torch.tensor(labels.shape) - torch.tensor(self.size)
        low, high = slack.clamp(max=0), slack.clamp(min=0)
        if torch.rand(()) < _FOREGROUND_SHARE:
            foreground = ((labels != 0) & (labels != self.outside)).nonzero()
            if len(foreground):
                pixel = foreground[torch.randint(len(foreground), ())]
                low, high = low.maximum(pixel - torch.tensor(self.size) + 1), high.minimum(pixel)
        return (low + (torch.rand(len(low)) * (high - low + 1)).long()).tolist()

    def _warp(self, image: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The middle of a larger patch, seen through a matrix within ``warp`` of the identity."""
        dims = len(self.size)
        matrix = torch.eye(dims) + self.warp * (2 * torch.rand(dims, dims) - 1)
        offsets = torch.meshgrid(*(torch.arange(side) - (side - 1) / 2 for side in self.size), indexing="ij")
        grid = (torch.stack(offsets, dim=-1) @ matrix * 2 / torch.tensor(labels.shape)).flip(-1)
        # Letting the classes vote keeps outlines smooth, where the nearest label would make them ragged.
        classes = labels.unique()
        planes = torch.cat([image, labels == classes.view(-1, *[1] * dims)])
        planes = F.grid_sample(planes[None], grid[None], align_corners=False)[0]
        return planes[: len(image)], classes[planes[len(image) :].max(0).indices]
