"""A small YOLO-style network with an auxiliary head."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation as Conv

from deepsup.recipes.detection._grid import VALUES_PER_BOX


class GridDetector(nn.Module):
    """Predicts, for each cell of a grid, one class and ``num_boxes`` boxes.

    Takes ``(B, 3, H, W)`` images in [0, 1]. Returns ``{"main": …, "aux": …}``, both of shape
    ``(B, num_classes + 5·num_boxes, H / 2ⁿ, W / 2ⁿ)`` for n widths; ``aux`` branches off before the last stage.
    A cell holds its class logits, then the logits of x, y, width, height and confidence of each box.

    Args:
        num_classes: Kinds of object; there is no class for the background.
        num_boxes: Boxes that each cell proposes.
        widths: Channels of each stage. Each stage halves the size.

    >>> GridDetector(num_classes=20)(torch.rand(2, 3, 112, 112))["main"].shape
    torch.Size([2, 30, 7, 7])
    """

    def __init__(self, num_classes: int, num_boxes: int = 2, widths: Sequence[int] = (16, 32, 64, 96)) -> None:
        super().__init__()
        if num_classes < 1 or num_boxes < 1 or len(widths) < 2:
            raise ValueError(
                f"A grid detector needs at least one class, one box and two widths, but got {num_classes=}, "
                f"{num_boxes=} and {widths=}."
            )
        *early, last = widths
        self.trunk = nn.Sequential(Conv(3, early[0], stride=2))
        for before, width in pairwise(early):
            self.trunk.extend([Conv(before, width, stride=2), Conv(width, width)])

        def head() -> nn.Conv2d:
            layer = nn.Conv2d(last, num_classes + VALUES_PER_BOX * num_boxes, 1)
            assert layer.bias is not None
            # Most cells are empty, so confidence starts low.
            nn.init.constant_(layer.bias[num_classes:].view(num_boxes, -1)[:, -1], -4)
            return layer

        self.main = nn.Sequential(Conv(early[-1], last, stride=2), Conv(last, last), Conv(last, last), head())
        self.aux = nn.Sequential(Conv(early[-1], last, stride=2), head())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.trunk((images * 2 - 1).contiguous(memory_format=torch.channels_last))
        return {"main": self.main(features), "aux": self.aux(features)}
