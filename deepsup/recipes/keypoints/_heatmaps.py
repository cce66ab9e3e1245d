"""From points to heatmaps and back. Points are (x, y) fractions of the map: 0 and 1 are its outer edges."""

import torch
from torch import Tensor


def draw_heatmaps(points: Tensor, size: int, sigma: float) -> Tensor:
    """``(K, size, size)`` maps exp(−d² / 2σ²) about ``(K, 2)`` points, σ in cells; zeros for a NaN point."""
    distances = torch.arange(size) + 0.5 - points[..., None] * size
    bells = torch.exp(-0.5 * (distances / sigma) ** 2)
    # Cutting the far tails keeps out denormal numbers, on which a CPU is many times slower.
    across, down = torch.where(bells > 1e-6, bells, 0).unbind(-2)
    return down[..., :, None] * across[..., None, :]


def find_peaks(heatmaps: Tensor) -> tuple[Tensor, Tensor]:
    """The place ``(..., 2)`` and the height ``(...)`` of the peak of each ``(..., H, W)`` map.

    The place is finer than a cell: along each axis, it is the top of the Gaussian through the highest
    cell and its two neighbours.
    """
    heatmaps = heatmaps.float()
    width = heatmaps.shape[-1]
    heights, index = heatmaps.flatten(-2).max(-1)
    row, column = index // width, index % width
    across = heatmaps.take_along_dim(row[..., None, None], -2).squeeze(-2)
    down = heatmaps.take_along_dim(column[..., None, None], -1).squeeze(-1)
    return torch.stack([_summit(across, column), _summit(down, row)], -1), heights


def _summit(profile: Tensor, index: Tensor) -> Tensor:
    cells = profile.shape[-1]
    around = (index[..., None] + torch.arange(-1, 2, device=index.device)).clamp(0, cells - 1)
    before, at, after = profile.gather(-1, around).clamp_min(1e-6).log().unbind(-1)
    shift = 0.5 * (after - before) / (2 * at - before - after).clamp_min(1e-6)
    inside = (index > 0) & (index < cells - 1)
    return (index + 0.5 + shift * inside) / cells
