"""From a case's logits to the files of its prediction."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepsup import SupervisionError
from deepsup.recipes._data.files._folders import is_volume
from deepsup.recipes._data.files._masks import write_mask
from deepsup.recipes._data.files._volumes import write_volume
from deepsup.recipes.segmentation._dice import holds_probabilities

Enlarge = Callable[[Tensor], Tensor]  # a map, to the case's size


def class_logits(head: Any, spatial_dims: int, from_logits: bool | None) -> Tensor:
    """``(C, *S)`` of a head ``(1, C, *S)``. A single channel becomes the second of two."""
    if not isinstance(head, Tensor) or head.ndim != spatial_dims + 2:
        found = f"has the shape {tuple(head.shape)}" if isinstance(head, Tensor) else "holds several"
        raise SupervisionError(
            f"Labels need one map of logits (B, C, *S), but the head to predict with {found}. Name a map with head=, "
            "or with the criterion's main=."
        )
    if head.shape[1] > 1:
        return head[0]
    logits = head[0].float().logit(1e-7) if holds_probabilities(head, from_logits) else head[0]
    return torch.cat([torch.zeros_like(logits), logits])


def top_classes(logits: Tensor, enlarge: Enlarge) -> Tensor:
    """The argmax of the enlarged logits, with one class enlarged at a time."""
    best = enlarge(logits[0]).clone(memory_format=torch.contiguous_format)
    labels = torch.zeros_like(best, dtype=torch.uint8 if len(logits) <= 256 else torch.int32)
    for label in range(1, len(logits)):
        scores = enlarge(logits[label])
        labels.masked_fill_(scores > best, label)
        best.clamp_(min=scores)
    return labels.cpu()


def write_labels(labels: Tensor, label_values: Sequence[Any], source: Path, destination: Path) -> Path:
    """Write a label map, with the numbers or the colours that the training labels had."""
    colours = label_values if label_values and not isinstance(label_values[0], int) else None
    if colours is None and list(label_values) != list(range(len(label_values))):
        # A network may have more channels than there are classes.
        labels = torch.from_numpy(np.array([*label_values, 0], np.int32).take(labels.numpy(), mode="clip"))
    if is_volume(source):
        write_volume(labels, path := destination.with_name(f"{destination.name}.nii.gz"), like=source)
    else:
        write_mask(labels, path := destination.with_name(f"{destination.name}.png"), colours)
    return path


def write_probabilities(logits: Tensor, enlarge: Enlarge, source: Path, destination: Path) -> None:
    probabilities = torch.stack([enlarge(each.float()).cpu() for each in logits]).softmax(0)
    if is_volume(source):
        write_volume(probabilities, destination.with_name(f"{destination.name}.probabilities.nii.gz"), like=source)
    else:
        np.save(destination.with_name(f"{destination.name}.probabilities.npy"), probabilities.numpy())
