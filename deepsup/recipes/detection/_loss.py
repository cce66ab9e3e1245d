"""The loss of one image's grid against that image's boxes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepsup._cuda_graphs import is_captured
from deepsup.recipes.detection._grid import Objects, read_cells

_WAITS = 32  # checks in training that may wait for a GPU: enough to catch boxes in pixels
_TINY_AREA = 1e-7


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

    A box or a label out of range raises a ``ValueError``. In training on a GPU, where looking stalls the device, only
    the first 32 calls look; later such an image's loss is NaN.

    >>> target = {"boxes": torch.tensor([[0.375, 0.375, 0.625, 0.625]]), "labels": torch.tensor([2])}
    >>> loss, parts = GridLoss(num_classes=4)(torch.zeros(1, 14, 7, 7), target)
    >>> {name: round(part.item(), 2) for name, part in parts.items()}
    {'box': 0.0, 'class': 1.39, 'confidence': 67.93}
    """

    _waits_left = _WAITS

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
        sound = self._check(boxes, labels, may_wait=not head.requires_grad)
        boxes, labels = torch.where(sound[:, None], boxes, 0), torch.where(sound, labels, 0)
        crowd = target.get("iscrowd", torch.zeros_like(labels)).bool()

        # Boxes that don't count are masked and never dropped: a GPU would have to tell the host how many are left.
        homes, is_object = _one_per_cell(boxes, ~crowd, *head.shape[-2:])
        overlaps, generalized = _overlaps(cells.boxes[homes], boxes[:, None])
        overlap, best = overlaps.detach().max(-1)

        logits = cells.confidence_logits
        places, overlap = homes * logits.shape[1] + best, torch.where(is_object, overlap, 0)
        wanted = logits.new_zeros(logits.numel()).scatter_add_(0, places, overlap).view_as(logits)
        is_home = (is_object & (homes == torch.arange(len(logits), device=head.device)[:, None])).any(-1)
        counts = is_home | ~(crowd & _inside(cells.centres, boxes)).any(-1)
        by_box = {
            "box": 1 - generalized.gather(1, best[:, None])[:, 0],
            "class": F.cross_entropy(cells.class_logits[homes], labels, reduction="none"),
        }
        parts = {name: torch.where(is_object, values, 0).sum() for name, values in by_box.items()}
        parts["confidence"] = F.binary_cross_entropy_with_logits(
            logits, wanted, counts[:, None].to(head.dtype), reduction="sum"
        )
        total = self.box_weight * parts["box"] + parts["class"] + parts["confidence"]
        return total * torch.where(sound.all(), 1.0, torch.nan), parts

    def _check(self, boxes: Tensor, labels: Tensor, may_wait: bool) -> Tensor:
        """Which boxes are sound. Where it can look, it raises for one that is not."""
        sound = ((boxes >= 0) & (boxes <= 1)).all(-1) & (boxes[:, :2] <= boxes[:, 2:]).all(-1)
        sound &= (labels >= 0) & (labels < self.num_classes)
        if not (boxes.is_cpu or may_wait):
            if not self._waits_left or is_captured(boxes):
                return sound
            self._waits_left -= 1
        if not sound.all():
            raise ValueError(
                f"Expected boxes as x1, y1, x2, y2 from 0 to 1 and labels from 0 to {self.num_classes - 1}, "
                f"but got {boxes[~sound][0].tolist()} with label {labels[~sound][0]}. Divide pixels by the "
                "image's width and height, and count classes from 0."
            )
        return sound


def _one_per_cell(boxes: Tensor, eligible: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The cell of each box, and whether it gets it: the largest eligible box does, and of equals the first."""
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).unbind(-1)
    homes = (y * rows).long().clamp_max(rows - 1) * columns + (x * columns).long().clamp_max(columns - 1)
    areas = _area(boxes[:, :2], boxes[:, 2:])
    outranked = (areas[:, None] < areas) | (areas[:, None] == areas).tril(-1)
    return homes, eligible & ~(outranked & eligible & (homes[:, None] == homes)).any(-1)


def _overlaps(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and GIoU of boxes that broadcast. torchvision's GIoU loss indexes by a mask, which makes a GPU wait."""
    (a_low, a_high), (b_low, b_high) = a.chunk(2, -1), b.chunk(2, -1)
    both = _area(torch.maximum(a_low, b_low), torch.minimum(a_high, b_high))
    hull = _area(torch.minimum(a_low, b_low), torch.maximum(a_high, b_high))
    either = _area(a_low, a_high) + _area(b_low, b_high) - both
    return both / either, both / (either + _TINY_AREA) - (hull - either) / (hull + _TINY_AREA)


def _area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).relu().unbind(-1)
    return width * height


def _inside(points: Tensor, boxes: Tensor) -> Tensor:
    """Whether each point lies in each box."""
    return ((points[:, None] >= boxes[:, :2]) & (points[:, None] <= boxes[:, 2:])).all(-1)
