"""A U-Net for images and volumes, with a head on each level of its decoder."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class UNet(nn.Module):
    """Maps ``(B, in_channels, *S)``, of any size, to a list of class logits, finest first.

    Head ``i`` is ``(B, num_classes, *ceil(S / 2**i))``, and there is one head fewer than ``widths``. A level
    is entered by a strided convolution and left by a transposed one, whose result is added to the skip
    connection: that halves the cost of the decoder's first convolution against concatenating them.

    Args:
        spatial_dims: 2 for images, 3 for volumes.
        widths: the channels of each level, finest first.
        depths: the convolutions of each level, in the encoder and again in the decoder. The default is 2.

    >>> heads = UNet(2, 3, num_classes=5, widths=(8, 16, 32))(torch.rand(1, 3, 33, 48))
    >>> [tuple(head.shape) for head in heads]
    [(1, 5, 33, 48), (1, 5, 17, 24)]
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        num_classes: int,
        widths: Sequence[int] = (16, 32, 64, 128),
        depths: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        depths = [2] * len(widths) if depths is None else depths
        if spatial_dims not in (2, 3):
            raise ValueError(f"spatial_dims must be 2 (images) or 3 (volumes), got {spatial_dims}.")
        if len(widths) < 2 or len(depths) != len(widths) or min(depths) < 1:
            raise ValueError(
                "A U-Net needs two widths or more, and a depth of at least 1 for each. "
                f"Got widths {list(widths)} and depths {list(depths)}."
            )
        self.in_channels = in_channels
        conv, up = (nn.Conv2d, nn.ConvTranspose2d) if spatial_dims == 2 else (nn.Conv3d, nn.ConvTranspose3d)
        entries, upper = [in_channels, *widths], range(len(widths) - 1)
        self.encoder = nn.ModuleList(
            _stage(spatial_dims, entries[level], width, depths[level], stride=2 if level else 1)
            for level, width in enumerate(widths)
        )
        self.up = nn.ModuleList(up(widths[i + 1], widths[i], 2, stride=2, bias=False) for i in upper)
        self.decoder = nn.ModuleList(_stage(spatial_dims, widths[i], widths[i], depths[i]) for i in upper)
        self.heads = nn.ModuleList(conv(widths[i], num_classes, 1) for i in upper)

    def forward(self, images: Tensor) -> list[Tensor]:
        # Narrow convolutions run about a quarter faster with the channels last, and pass that layout on.
        features = images.to(memory_format=torch.channels_last if images.ndim == 4 else torch.channels_last_3d)
        skips = []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        logits = []
        for level in reversed(range(len(self.decoder))):
            skip, enlarged = skips[level], self.up[level](features)
            # An odd side comes back one longer. This drops its last pixel; a slice would not export.
            features = self.decoder[level](skip + F.interpolate(enlarged, skip.shape[2:], mode="nearest"))
            logits.append(self.heads[level](features))
        return logits[::-1]


def _stage(spatial_dims: int, in_channels: int, width: int, depth: int, stride: int = 1) -> nn.Sequential:
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if spatial_dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
    stage = nn.Sequential()
    for _ in range(depth):
        stage.extend([conv(in_channels, width, 3, stride, 1, bias=False), norm(width), nn.ReLU(inplace=True)])
        in_channels, stride = width, 1
    return stage
