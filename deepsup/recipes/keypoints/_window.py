"""The square of an image that the network sees."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Window:
    """A square about (x, y), turned by ``angle`` radians; lengths are in the image's pixels."""

    x: float
    y: float
    side: float
    angle: float = 0.0

    @classmethod
    def around(cls, left: float, top: float, right: float, bottom: float, margin: float = 1.0) -> "Window":
        return cls((left + right) / 2, (top + bottom) / 2, margin * max(right - left, bottom - top))

    def jittered(self, degrees: float, zoom: float, shift: float) -> "Window":
        """Turned, zoomed and moved at random, by at most these amounts (the last two as fractions)."""
        across, down, growth, turn = (torch.rand(4) * 2 - 1).tolist()
        return Window(
            self.x + across * shift * self.side,
            self.y + down * shift * self.side,
            self.side * (1 + zoom) ** growth,
            self.angle + turn * math.radians(degrees),
        )

    def to_image(self, fractions: Tensor) -> Tensor:
        """``(..., 2)`` fractions of the window as pixels of the image."""
        return (fractions - 0.5) @ self._axes() * self.side + torch.tensor([self.x, self.y])

    def from_image(self, pixels: Tensor) -> Tensor:
        """The inverse of ``to_image``."""
        return (pixels - torch.tensor([self.x, self.y])) @ self._axes().T / self.side + 0.5

    def cut(self, image: Tensor, size: int) -> Tensor:
        """The window's part of a ``(C, H, W)`` image as ``(C, size, size)``, black beyond the image."""
        height, width = image.shape[-2:]
        if self.side > 2 * size:  # bilinear sampling would skip pixels
            shrunk = [math.ceil(length * size / self.side) for length in (height, width)]
            image = F.interpolate(image[None], shrunk, mode="bilinear", antialias=True)[0]
        centres = (torch.arange(size) + 0.5) / size
        pixels = self.to_image(torch.stack(torch.meshgrid(centres, centres, indexing="xy"), -1))
        grid = pixels * torch.tensor([2 / width, 2 / height]) - 1
        return F.grid_sample(image[None], grid[None], align_corners=False)[0]

    def _axes(self) -> Tensor:
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        return torch.tensor([[cos, sin], [-sin, cos]])
