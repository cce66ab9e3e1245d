"""Backbones of three makes behind one face: images in [0, 1] to a list of feature maps, finest first."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from deepsup._extras import require

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_SMALL_WIDTHS = (12, 24, 32, 48)
_VGG_CUTS = (0, 4, 9, 16, 23, 30)  # each stage but the first starts at a pooling layer


class Backbone(nn.Module):
    """``body``, with its normalisation and its geometry.

    Attributes:
        channels, strides: of each stage.
        remainder: on an image whose sides are this much over a multiple of the last stride, the cells of
            every stage lie symmetrically about the image's centre. It is 1 for ResNet's padded, strided
            convolutions and 0 for VGG's pooling. Mixing the two up would shift a stage by half its stride.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, body: nn.Module, strides: Sequence[int], statistics: Mapping[str, Any]) -> None:
        super().__init__()
        self.body, self.strides = body, list(strides)
        self.channels_last = getattr(body, "output_fmt", None) == "NHWC"
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(statistics[name]).view(3, 1, 1))
        self.eval()
        self._measure()
        self.train()

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.body((images - self.mean) / self.std)
        return [feature.permute(0, 3, 1, 2) if self.channels_last else feature for feature in features]

    def _measure(self) -> None:
        stride = self.strides[-1]
        side = stride * max(2, 96 // stride)
        try:
            features = self(self.mean.expand(1, 3, side, side))
        except AssertionError as error:
            raise ValueError(
                f"The backbone takes images of one size only ({error}). Free it with model.backbone_options: "
                "{dynamic_img_size: true} for a ViT, {strict_img_size: false} for a Swin."
            ) from error
        self.channels = [feature.shape[1] for feature in features]
        self._freeze_unused(features)

        @torch.no_grad()
        def gains_a_cell(extra: int) -> bool:
            try:
                return bool(self(self.mean.expand(1, 3, side + extra, side))[-1].shape != features[-1].shape)
            except (AssertionError, RuntimeError):  # it takes whole patches only
                return False

        # The smallest image that gives a number of cells has no pixel to spare on either side.
        # Windowed transformers, which are the channels-last ones, tile from the corner whatever the size.
        self.remainder = 0 if self.channels_last else bisect_left(range(stride), True, key=gains_a_cell)

    def _freeze_unused(self, features: list[Tensor]) -> None:
        """Freeze the stages that some timm families keep unasked, whose gradients DDP would wait for."""
        if features[-1].requires_grad:
            trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
            gradients = torch.autograd.grad([feature.sum() for feature in features], trained, allow_unused=True)
            for parameter, gradient in zip(trained, gradients, strict=True):
                parameter.requires_grad_(gradient is not None)


class _Stages(nn.ModuleList):
    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for stage in self:
            x = stage(x)
            features.append(x)
        return features


def build_backbone(name: str, pretrained: bool, stages: int | None, options: Mapping[str, Any]) -> Backbone:
    if stages is not None and stages < 1:
        raise ValueError(f"model.stages must be at least 1, or null for all; got {stages}.")
    if name not in _OWN:
        return _timm(name, pretrained, stages, options)
    if options:
        raise ValueError(f"model.backbone_options go to timm, and {name!r} is not from timm. Leave them out.")
    parts = list(_OWN[name](pretrained))
    if (stages or 0) > len(parts):
        raise ValueError(f"{name!r} has {len(parts)} stages, but model.stages={stages}. Ask for fewer.")
    body = _Stages(parts[:stages])
    return Backbone(body, [2**stage for stage in range(len(body))], _IMAGENET)


def _small(pretrained: bool) -> Iterable[nn.Module]:
    if pretrained:
        raise ValueError("The 'small' backbone has no pretrained weights. Set model.pretrained=false.")
    for stage, (narrow, wide) in enumerate(pairwise((3, *_SMALL_WIDTHS))):
        layers: list[nn.Module] = [nn.MaxPool2d(2)] if stage else []
        for inputs in (narrow, wide):
            layers += [nn.Conv2d(inputs, wide, 3, padding=1, bias=False), nn.BatchNorm2d(wide), nn.ReLU(True)]
        yield nn.Sequential(*layers)


def _vgg16(pretrained: bool) -> Iterable[nn.Module]:
    if pretrained:
        layers = torchvision.models.vgg16(weights="IMAGENET1K_V1").features
    else:  # without the classifier, which has nine tenths of the weights
        layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
        for layer in layers:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return [layers[start:end] for start, end in pairwise(_VGG_CUTS)]


def _timm(name: str, pretrained: bool, stages: int | None, options: Mapping[str, Any]) -> Backbone:
    timm = require("timm", "recipes")
    if ":" not in name and not timm.is_model(name):
        raise ValueError(f"Unknown backbone {name!r}. Use one of {list(_OWN)}, or of timm.list_models().")
    chosen = {} if stages is None else {"out_indices": tuple(range(stages))}
    try:
        body = timm.create_model(name, pretrained=pretrained, features_only=True, **{**chosen, **options})
        strides = body.feature_info.reduction()
    except IndexError as error:
        raise ValueError(f"{name!r} has fewer than {stages} stages. Ask for fewer.") from error
    return Backbone(body, strides, {**_IMAGENET, **body.pretrained_cfg})


_OWN = {"small": _small, "torchvision/vgg16": _vgg16}
