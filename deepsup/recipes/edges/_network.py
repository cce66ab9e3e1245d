"""Holistically-nested edge detection."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepsup.recipes.edges._backbones import build_backbone


class HED(nn.Module):
    """An edge map from each stage of a backbone, and their learned fusion (Xie and Tu 2015).

    It takes ``(B, 3, H, W)`` images in [0, 1], of any size, and returns logits ``(B, 1, H, W)`` named
    ``side1`` (the finest), ``side2`` … and ``fuse`` = Σ wᵢ·sideᵢ + b, whose weights start as the mean.

    Args:
        backbone: ``"small"`` (built in), ``"torchvision/vgg16"`` (the paper's), or the name of a timm model.
        pretrained: start the backbone from its published weights.
        stages: use only this many of the backbone's stages, finest first.
        top_down: 0 gives the paper's side outputs, a 1×1 convolution of one stage each. Otherwise it is the
            width of a path that hands the features of each side output on to the next finer one.
        backbone_options: further arguments of ``timm.create_model``.

    >>> heads = HED("small")(torch.rand(1, 3, 21, 33))
    >>> list(heads), heads["fuse"].shape
    (['side1', 'side2', 'side3', 'side4', 'fuse'], torch.Size([1, 1, 21, 33]))
    """

    def __init__(
        self,
        backbone: str = "small",
        *,
        pretrained: bool = False,
        stages: int | None = None,
        top_down: int = 0,
        backbone_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if top_down < 0:
            raise ValueError(f"model.top_down is a number of channels, or 0 for none; got {top_down}.")
        self.backbone = build_backbone(backbone, pretrained, stages, backbone_options or {})
        channels = self.backbone.channels
        self.top_down = _TopDown(channels, self.backbone.strides, top_down) if top_down else nn.Identity()
        self.sides = nn.ModuleList(_scorer(top_down or width, 0.0, 0.01) for width in channels)
        self.fuse = _scorer(len(channels), 1 / len(channels), 0.0)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        height, width = images.shape[-2:]
        strides = self.backbone.strides
        right, below = ((self.backbone.remainder - side) % strides[-1] for side in (width, height))
        padded = F.pad(images, (0, right, 0, below), mode="replicate")
        sides = [
            _enlarge(side(feature), stride, padded.shape[-2:], (height, width))
            for side, feature, stride in zip(self.sides, self.top_down(self.backbone(padded)), strides, strict=True)
        ]
        heads = {f"side{number}": side for number, side in enumerate(sides, 1)}
        return {**heads, "fuse": self.fuse(torch.cat(sides, dim=1))}


class _TopDown(nn.Module):
    """A thin feature pyramid, so that the fine stages know what the coarse ones saw."""

    def __init__(self, channels: Sequence[int], strides: Sequence[int], width: int) -> None:
        super().__init__()
        self.strides = strides
        self.narrow = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in channels)
        self.mix = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        mixed: list[Tensor] = []
        for stage in reversed(range(len(features))):
            x = self.narrow[stage](features[stage])
            if mixed:
                factor = self.strides[stage + 1] // self.strides[stage]
                x = x + _enlarge(mixed[-1], factor, x.shape[-2:], x.shape[-2:])
            mixed.append(self.mix[stage](x.relu()))
        return [x.relu() for x in reversed(mixed)]


def _scorer(channels: int, mean: float, std: float) -> nn.Conv2d:
    layer = nn.Conv2d(channels, 1, 1)
    nn.init.normal_(layer.weight, mean, std)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def _enlarge(x: Tensor, factor: int, size: Sequence[int], kept: Sequence[int]) -> Tensor:
    """Bilinear interpolation by exactly ``factor`` into the centre of ``size``, of which the corner ``kept``.

    ``F.interpolate`` would stretch the cells to fit, and so move them off the pixels that they saw.
    """

    def weights(axis: int) -> Tensor:
        cells = x.shape[axis]
        from_centre = torch.arange(kept[axis], device=x.device) * 2 - (size[axis] - 1)
        place = (from_centre + factor * (cells - 1)).clamp(0, 2 * factor * (cells - 1)) / (2 * factor)
        return (1 - (place[:, None] - torch.arange(cells, device=x.device)).abs()).relu().to(x.dtype)

    return weights(-2) @ x @ weights(-1).T
