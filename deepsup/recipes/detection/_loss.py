"""The loss of one image's grid against that image's boxes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_area, box_iou, generalized_box_iou_loss

from deepsup.recipes.detection._grid import Objects, read_cells


class GridLoss(nn.Module):
    """A YOLO-style loss for one image: use it in a term with ``per_sample=True``.

    The head is ``(1, num_classes + 5·num_boxes, rows, columns)``. The target is a dict of ``boxes`` ``(N, 4)``,
    x1, y1, x2, y2 as fractions of the image, ``labels`` ``(N,)`` and, optionally, ``iscrowd`` ``(N,)``.

    An object belongs to the cell of its centre (of several, the cell takes the largest), and there to the
    proposal that overlaps it most. The loss is

        box_weight · Σ (1 − GIoU) + Σ cross-entropy of the class + Σ binary cross-entropy of the confidence,

    the first two over objects, the last over all proposals, whose target is the IoU with their object, or 0.
    A crowd is no object, and the cells inside it are not blamed for finding one. The three sums are
    also returned, for logging.

    >>> target = {"boxes": torch.tensor([[0.375, 0.375, 0.625, 0.625]]), "labels": torch.tensor([2])}
    >>> loss, parts = GridLoss(num_classes=4)(torch.zeros(1, 14, 7, 7), target)
    >>> {name: round(part.item(), 2) for name, part in parts.items()}
    {'box': 0.0, 'class': 1.39, 'confidence': 67.93}
    """

    def __init__(self, num_classes: int, box_weight: float = 5.0) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.box_weight = box_weight

    def forward(self, head: Tensor, target: Objects) -> tuple[Tensor, dict[str, Tensor]]:
        if head.ndim != 4 or len(head) != 1 or not isinstance(target, dict):
            raise ValueError(
                f"GridLoss scores one image's (1, C, rows, columns) head against a dict, but got "
                f"{tuple(head.shape)} and a {type(target).__name__}. Give its term per_sample=True."
            )
        cells = read_cells(head[0], self.num_classes)
        boxes, labels = target["boxes"].to(head.dtype), target["labels"]
        self._check(boxes, labels)
        crowd = target.get("iscrowd", torch.zeros_like(labels)).bool()
        objects, homes = _one_per_cell(boxes, ~crowd, *head.shape[-2:])

        each = torch.arange(len(homes), device=head.device)
        proposals, truth = cells.boxes[homes], boxes[objects]
        overlaps = box_iou(proposals.detach().flatten(0, 1), truth).unflatten(0, proposals.shape[:2])
        overlap, best = overlaps[each, :, each].max(-1)

        wanted = torch.zeros_like(cells.confidence_logits).index_put_((homes, best), overlap)
        counts = ~_inside(cells.centres, boxes[crowd]).index_fill_(0, homes, False)
        parts = {
            "box": generalized_box_iou_loss(proposals[each, best], truth, reduction="sum"),
            "class": F.cross_entropy(cells.class_logits[homes], labels[objects], reduction="sum"),
            "confidence": F.binary_cross_entropy_with_logits(
                cells.confidence_logits, wanted, counts[:, None].to(head.dtype), reduction="sum"
            ),
        }
        return self.box_weight * parts["box"] + parts["class"] + parts["confidence"], parts

    def _check(self, boxes: Tensor, labels: Tensor) -> None:
        sound = ((boxes >= 0) & (boxes <= 1)).all(-1) & (boxes[:, :2] <= boxes[:, 2:]).all(-1)
        sound &= (labels >= 0) & (labels < self.num_classes)
        if not sound.all():
            raise ValueError(
                f"Expected boxes as x1, y1, x2, y2 from 0 to 1 and labels from 0 to {self.num_classes - 1}, "
                f"but got {boxes[~sound][0].tolist()} with label {labels[~sound][0]}. Divide pixels by the "
                "image's width and height, and count classes from 0."
            )


def _one_per_cell(boxes: Tensor, eligible: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The indices of the boxes that get a cell, and of their cells."""
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).unbind(-1)
    homes = (y * rows).long().clamp_max(rows - 1) * columns + (x * columns).long().clamp_max(columns - 1)
    order = box_area(boxes).argsort(descending=True, stable=True)
    order = order[eligible[order]]
    taken = (homes[order, None] == homes[order]).tril(-1).any(-1)
    return order[~taken], homes[order[~taken]]


def _inside(points: Tensor, boxes: Tensor) -> Tensor:
    """Whether each point lies in any of the boxes."""
    return ((points[:, None] >= boxes[:, :2]) & (points[:, None] <= boxes[:, 2:])).all(-1).any(-1)
