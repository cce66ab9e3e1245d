"""A ResNet for small images."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation


class ResNet(nn.Sequential):
    """torchvision's blocks behind a stem that only halves the image. ``layer2.0`` is the second stage's first block.

    Args:
        widths: The channels of each stage. Every stage after the first halves the size again.
        blocks: How many each stage has.
        skips: Without them it is the plain network of He et al. (2016), which trains the worse the deeper it is.

    >>> [name for name, _ in ResNet(10, widths=(8, 16)).named_children()]
    ['stem', 'layer1', 'layer2', 'classifier']
    """

    def __init__(
        self, num_classes: int, widths: Sequence[int] = (32, 64, 128), blocks: int = 3, skips: bool = True
    ) -> None:
        parts: OrderedDict[str, nn.Module] = OrderedDict(stem=Conv2dNormActivation(3, widths[0], 3, 2))
        block = _residual if skips else _plain
        for stage, width in enumerate(widths):
            layers = [block(width, width, 1) for _ in range(blocks - (stage > 0))]
            if stage:
                layers.insert(0, block(widths[stage - 1], width, 2))
            parts[f"layer{stage + 1}"] = nn.Sequential(*layers)
        parts["classifier"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], num_classes))
        super().__init__(parts)


def _residual(inputs: int, outputs: int, stride: int) -> nn.Module:
    shortcut = None if stride == 1 else Conv2dNormActivation(inputs, outputs, 1, stride, activation_layer=None)
    block: nn.Module = BasicBlock(inputs, outputs, stride, shortcut)
    return block


def _plain(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(Conv2dNormActivation(inputs, outputs, 3, stride), Conv2dNormActivation(outputs, outputs, 3))
