"""A project of your own: a network and a data module that know nothing of deepsup."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader


class DiscNet(nn.Module):
    """Returns class logits at full and at half size."""

    def __init__(self, width: int = 8, classes: int = 2) -> None:
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(1, width, 3, padding=1), nn.ReLU())
        self.coarse = nn.Sequential(nn.Conv2d(width, width, 3, stride=2, padding=1), nn.ReLU())
        self.fine_head, self.coarse_head = nn.Conv2d(width, classes, 1), nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> list[Tensor]:
        fine = self.fine(x)
        coarse = self.coarse(fine)
        return [self.fine_head(fine + F.interpolate(coarse, fine.shape[2:])), self.coarse_head(coarse)]


class DiscData(pl.LightningDataModule):
    """Noisy discs, with their masks."""

    def __init__(self, batch_size: int = 8, count: int = 64) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        centres = 4 + 8 * torch.rand(count, 1, 1, 2, generator=generator)
        grid = torch.cartesian_prod(torch.arange(16), torch.arange(16)).view(16, 16, 2)
        masks = ((grid - centres).norm(dim=-1) < 4).long()
        images = 0.25 + 0.5 * masks[:, None] + 0.1 * torch.randn(count, 1, 16, 16, generator=generator)
        self.samples, self.batch_size = list(zip(images, masks, strict=True)), batch_size

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.samples[16:], self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.samples[:9], self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.samples[9:16], self.batch_size)
