"""What the channels of a grid mean. Boxes are x1, y1, x2, y2 as fractions of the image."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms

VALUES_PER_BOX = 5
_MAX_OVERLAP = 0.5  # the IoU above which two boxes of a class are one object
_MOST_DETECTIONS = 100  # COCO's mAP looks at no more

Objects = dict[str, Tensor]
"""One image's ``boxes`` (N, 4) and ``labels`` (N,), with ``scores`` if found, or ``iscrowd`` if true."""


class Cells(NamedTuple):
    """One image's grid, row by row."""

    class_logits: Tensor  # (cells, classes)
    boxes: Tensor  # (cells, num_boxes, 4)
    confidence_logits: Tensor  # (cells, num_boxes)
    centres: Tensor  # (cells, 2)


def read_cells(grid: Tensor, num_classes: int) -> Cells:
    """Take a ``(num_classes + 5·num_boxes, rows, columns)`` grid apart."""
    channels, rows, columns = grid.shape
    if channels <= num_classes or (channels - num_classes) % VALUES_PER_BOX:
        raise ValueError(
            f"A grid of {num_classes} classes has {num_classes} + 5·num_boxes channels, but this one has "
            f"{channels}. Use the same classes for the network, the loss and the module."
        )
    values = grid.flatten(1).T
    proposals = values[:, num_classes:].unflatten(1, (-1, VALUES_PER_BOX))
    offsets, sizes = proposals[..., :4].sigmoid().chunk(2, -1)
    cell = torch.arange(rows * columns, device=grid.device)
    corners = torch.stack([cell % columns, cell // columns], -1)
    counts = torch.stack([grid.new_full((), columns), grid.new_full((), rows)])  # new_tensor would make a GPU wait
    middles, halves = (corners[:, None] + offsets) / counts, sizes.square() / 2
    boxes = torch.cat([middles - halves, middles + halves], -1)
    return Cells(values[:, :num_classes], boxes, proposals[..., 4], (corners + 0.5) / counts)


def find_objects(grid: Tensor, num_classes: int, min_score: float) -> Objects:
    """The objects in one image's grid, best first, after non-maximum suppression within each class."""
    cells = read_cells(grid.float(), num_classes)
    chances, classes = cells.class_logits.softmax(-1).max(-1, keepdim=True)
    scores = chances * cells.confidence_logits.sigmoid()
    likely = scores >= min_score
    boxes, scores, labels = cells.boxes[likely].clamp(0, 1), scores[likely], classes.expand_as(likely)[likely]
    kept = batched_nms(boxes, scores, labels, _MAX_OVERLAP)[:_MOST_DETECTIONS]
    return {"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]}
