"""A light convolutional head for class logits."""

from collections.abc import Sequence

from torch import nn

_SMALL = 5  # a side that is halved no further
_NARROWEST, _NARROWEST_LAST, _WIDEST = 32, 128, 512


def conv_stages(channels: int, size: Sequence[int]) -> tuple[list[nn.Module], int]:
    """Depthwise-separable stages that halve a map down to about 4 pixels a side, and the channels that they end with.

    Each doubles the channels, so in 2D all cost about the same.
    """
    conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(size) - 1]
    norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[len(size) - 1]
    stages: list[nn.Module] = []
    while not stages or max(size) > _SMALL:
        stride = tuple(2 if side > _SMALL else 1 for side in size)
        size = [-(-side // step) for side, step in zip(size, stride, strict=True)]
        width = min(max(2 * channels, _NARROWEST if max(size) > _SMALL else _NARROWEST_LAST), _WIDEST)
        depthwise = conv(channels, channels, 3, stride, 1, groups=channels, bias=False)  # type: ignore[arg-type]
        pointwise = conv(channels, width, 1, bias=False)
        stages.append(nn.Sequential(depthwise, norm(channels), pointwise, norm(width), nn.ReLU()))
        channels = width
    return stages, channels
