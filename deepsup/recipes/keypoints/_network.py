"""A stacked hourglass with a heatmap at every scale of every stack."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - 1) // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = _conv(width, width)

    def forward(self, features: Tensor) -> Tensor:
        change: Tensor = self.branch(features)
        return features + change


class _Hourglass(nn.Module):
    """Down through ``widths`` and up again; returns the finest features and the heatmaps, finest first."""

    def __init__(self, num_keypoints: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(_conv(fine, coarse, stride=2), _Residual(coarse)) for fine, coarse in pairwise(widths)
        )
        self.waist = _Residual(widths[-1])
        self.narrow = nn.ModuleList(_conv(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(_Residual(width) for width in widths[:-1])
        # The finest head paints 2×2 cells from each feature vector: features at its own size would
        # cost more than the rest of the hourglass.
        heads = [
            nn.ConvTranspose2d(widths[0], num_keypoints, 2, stride=2),
            *(nn.Conv2d(width, num_keypoints, 1) for width in widths),
        ]
        self.heads = nn.ModuleList(heads)
        # Targets are nearly all zero: starting there saves the steps that would only silence noise.
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        levels = [features]
        for down in self.down:
            levels.append(down(levels[-1]))
        levels[-1] = self.waist(levels[-1])
        for i in reversed(range(len(self.up))):
            context = F.interpolate(self.narrow[i](levels[i + 1]), size=levels[i].shape[-2:])
            levels[i] = self.up[i](levels[i] + context)
        return levels[0], [head(level) for head, level in zip(self.heads, [levels[0], *levels], strict=True)]


class StackedHourglass(nn.Module):
    """Hourglasses in a row, each fed the features and the prediction of the one before.

    Takes ``(B, 3, H, W)`` images in [0, 1]. Returns ``[stack][scale]`` heatmaps of shape
    ``(B, num_keypoints, H / 2ˢ⁺¹, W / 2ˢ⁺¹)``, for scales s = 0 … ``len(widths)``.

    Args:
        num_keypoints: Heatmaps in each head.
        stacks: Number of hourglasses.
        widths: Channels at 1/4, 1/8, … of the image's size.

    >>> outputs = StackedHourglass(num_keypoints=17)(torch.rand(1, 3, 256, 256))
    >>> len(outputs), [heatmaps.shape[-1] for heatmaps in outputs[-1]]
    (4, [128, 64, 32, 16, 8])
    """

    def __init__(self, num_keypoints: int, stacks: int = 4, widths: Sequence[int] = (24, 32, 48, 64)) -> None:
        super().__init__()
        if min(num_keypoints, stacks, len(widths)) < 1:
            raise ValueError(
                f"An hourglass needs at least one keypoint, stack and width, but got {num_keypoints=}, "
                f"{stacks=} and {widths=}."
            )
        width = widths[0]
        self.stem = nn.Sequential(_conv(3, 16, stride=2), _conv(16, width, stride=2), _Residual(width))
        self.stacks = nn.ModuleList(_Hourglass(num_keypoints, widths) for _ in range(stacks))
        self.feedback = nn.ModuleList(nn.Conv2d(num_keypoints, width, 1) for _ in range(stacks - 1))

    def forward(self, images: Tensor) -> list[list[Tensor]]:
        features = self.stem((images * 2 - 1).contiguous(memory_format=torch.channels_last))
        outputs: list[list[Tensor]] = []
        for i, stack in enumerate(self.stacks):
            if i > 0:
                # Scale 1 is the prediction that has the features' size.
                features = features + self.feedback[i - 1](outputs[-1][1])
            features, heatmaps = stack(features)
            outputs.append(heatmaps)
        return outputs
