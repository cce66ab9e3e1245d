"""A ResNet for small pictures."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation


class ResNet(nn.Sequential):
    """torchvision's blocks behind a stem that only halves the picture. ``layer2.0`` is the second stage's first block.

    Args:
        widths: The channels of each stage. Every stage after the first halves the size again.
        blocks: How many each stage has.

    >>> [name for name, _ in ResNet(10, widths=(8, 16)).named_children()]
    ['stem', 'layer1', 'layer2', 'classifier']
    """

    def __init__(self, num_classes: int, widths: Sequence[int] = (32, 64, 128), blocks: int = 3) -> None:
        parts: OrderedDict[str, nn.Module] = OrderedDict(stem=Conv2dNormActivation(3, widths[0], 3, 2))
        for stage, width in enumerate(widths):
            layers = [BasicBlock(width, width) for _ in range(blocks - (stage > 0))]
            if stage:
                shortcut = Conv2dNormActivation(widths[stage - 1], width, 1, 2, activation_layer=None)
                layers.insert(0, BasicBlock(widths[stage - 1], width, 2, shortcut))
            parts[f"layer{stage + 1}"] = nn.Sequential(*layers)
        parts["classifier"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], num_classes))
        super().__init__(parts)
