"""What a data set calls its samples."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from .._packages import is_a

_COMPARED = 256  # samples


def sample_name(dataset: Any, index: int) -> str:
    """The sample's file, for the recipes, torchvision's ``ImageFolder`` and MONAI's data sets. Else its number."""
    return _file_of(*_innermost(dataset, index)) or f"sample {index}"


def fingerprint(dataset: Any) -> str:
    """A hash of which samples the indices mean, as far as subsets and file names show it. Moved files keep it."""
    places = (_innermost(dataset, index) for index in range(0, len(dataset), len(dataset) // _COMPARED + 1))
    shown = [(index, PurePath(_file_of(inner, index) or "").name) for inner, index in places]
    return hashlib.sha256(ascii((len(dataset), shown)).encode()).hexdigest()


def _innermost(dataset: Any, index: int) -> tuple[Any, int]:
    if isinstance(dataset, Subset):
        return _innermost(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _innermost(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def _file_of(dataset: Any, index: int) -> str | None:
    modules = [kind.__module__ for kind in type(dataset).__mro__]
    if is_a(dataset, "DatasetFolder"):
        return _first_path(dataset.samples[index])
    if any(module.startswith("monai.data.") for module in modules):
        items = getattr(dataset, "image_files", getattr(dataset, "data", None))
        return _first_path(items[index]) if isinstance(items, list | tuple) and len(items) == len(dataset) else None
    is_ours = modules[0].startswith("deepsup.recipes.") and hasattr(dataset, "file_of")
    return _first_path(dataset.file_of(index)) if is_ours else None


def _first_path(item: Any) -> str | None:
    if isinstance(item, Mapping):
        item = [item.get("image"), *item.values()]
    if isinstance(item, list | tuple):
        return next(filter(None, map(_first_path, item)), None)
    return str(os.fspath(item)) if isinstance(item, str | os.PathLike) else None
