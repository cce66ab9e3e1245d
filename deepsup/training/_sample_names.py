"""What a data set calls its samples."""

import os
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from ._packages import is_a


def sample_name(dataset: Any, index: int) -> str:
    """The sample's file, for the recipes, torchvision's ``ImageFolder`` and MONAI's data sets. Else its number."""
    file = _file_of(dataset, index)
    return os.fspath(file) if isinstance(file, str | os.PathLike) else f"sample {index}"


def _file_of(dataset: Any, index: int) -> Any:
    if isinstance(dataset, Subset):
        return _file_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _file_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    if is_a(dataset, "DatasetFolder"):
        return dataset.samples[index][0]
    if any(kind.__module__ == "monai.data.dataset" for kind in type(dataset).__mro__):
        items = dataset.data if isinstance(dataset.data, list) and len(dataset.data) == len(dataset) else None
        return items and isinstance(items[index], Mapping) and items[index].get("image")
    return (
        dataset.file_of(index)
        if type(dataset).__module__.startswith("deepsup.recipes.") and hasattr(dataset, "file_of")
        else None
    )
