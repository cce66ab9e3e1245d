"""What the recipes' loaders share."""

import math
from typing import Any

import torch
from torch.utils.data import DataLoader


def make_loader(data: Any, dataset: Any, batch_size: int, *, trains: bool, **options: Any) -> DataLoader[Any]:
    """For the data module ``data``. Workers don't persist: a checkpoint would lack their random state.

    A last training batch of one sample is dropped, as BatchNorm after global pooling can't train on it.
    """
    own = math.ceil(len(dataset) / (data.trainer.world_size if data.trainer else 1))
    options |= {"shuffle": trains, "drop_last": trains and own > batch_size > 1 and own % batch_size == 1}
    return DataLoader(
        dataset, batch_size, num_workers=data.num_workers, pin_memory=torch.cuda.is_available(), **options
    )
