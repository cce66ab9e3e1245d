"""What the recipes' loaders share."""

from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset


def make_loader(dataset: Dataset[Any], batch_size: int, num_workers: int, **options: Any) -> DataLoader[Any]:
    """Workers don't persist: their random state would be missing from checkpoints, and a resume inexact."""
    return DataLoader(dataset, batch_size, num_workers=num_workers, pin_memory=torch.cuda.is_available(), **options)
