"""Mean average precision that is the same on any number of ranks."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from deepsup._extras import require
from deepsup.recipes.detection._grid import Objects

_ROW = 6  # a box, its label, and its score or whether it is a crowd


class BoxMAP(Metric):
    """COCO's mAP, by torchmetrics: ``map_50`` and ``map_75`` at one IoU, ``map`` over IoUs 0.5 to 0.95.

    ``update(found, true)`` takes what ``MeanAveragePrecision`` takes: two lists with a dict for each image.
    That class exchanges its state image by image, so it fails when ranks hold unequal numbers of images.
    This one keeps flat tensors, and hands them to it at the end. ``kwargs`` go to torchmetrics' ``Metric``.

    >>> metric = BoxMAP()
    >>> true = {"boxes": torch.tensor([[0.0, 0.0, 10.0, 10.0]]), "labels": torch.tensor([0])}
    >>> found = {**true, "boxes": torch.tensor([[0.0, 0.0, 10.0, 6.2]]), "scores": torch.tensor([0.9])}
    >>> metric.update([found], [true])
    >>> metric.compute()
    {'map': tensor(0.3000), 'map_50': tensor(1.), 'map_75': tensor(0.)}
    """

    higher_is_better = True
    full_state_update = False
    found: list[Tensor]
    true: list[Tensor]
    counts: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require("pycocotools", "recipes")
        # All are vectors of floats, as is the empty state that torchmetrics makes up for an idle rank.
        for name in ("found", "true", "counts"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, found: list[Objects], true: list[Objects]) -> None:
        for guess, truth in zip(found, true, strict=True):
            self.found.append(_pack(guess, guess["scores"]))
            self.true.append(_pack(truth, truth.get("iscrowd", torch.zeros_like(truth["labels"]))))
            self.counts.append(self.true[-1].new_tensor([len(guess["labels"]), len(truth["labels"])]))

    def compute(self) -> dict[str, Tensor]:
        from torchmetrics.detection import MeanAveragePrecision

        found_counts, true_counts = dim_zero_cat(self.counts).long().view(-1, 2).T.tolist()
        found = dim_zero_cat(self.found).cpu().view(-1, _ROW).split(found_counts)
        true = dim_zero_cat(self.true).cpu().view(-1, _ROW).split(true_counts)
        # COCO breaks ties between scores by the order of the images, which depends on the ranks.
        images = sorted(zip(found, true, strict=True), key=lambda pair: [rows.tolist() for rows in pair])
        # COCO's cap of 100 detections would count the rest of a fuller image as missed.
        cap = max(100, *true_counts)
        metric = MeanAveragePrecision(
            max_detection_thresholds=[1, 10, cap], extended_summary=True, sync_on_compute=False
        )
        metric.warn_on_many_detections = False
        metric.update(
            [{**_unpack(rows), "scores": rows[:, 5]} for rows, _ in images],
            [{**_unpack(rows), "iscrowd": rows[:, 5].long()} for _, rows in images],
        )
        # Its own "map" is -1 under another cap. The axes are IoU, recall, class, area (all first) and cap.
        precision = metric.compute().get("precision", torch.empty(10, 0, 1, 1))[..., 0, -1]
        parts = {"map": precision, "map_50": precision[0], "map_75": precision[5]}
        return {name: each[each >= 0].mean().nan_to_num().float().to(self.device) for name, each in parts.items()}


def _pack(objects: Objects, last: Tensor) -> Tensor:
    columns = [objects["boxes"].reshape(-1, 4), objects["labels"], last]
    return torch.column_stack([column.float() for column in columns]).flatten()


def _unpack(rows: Tensor) -> Objects:
    return {"boxes": rows[:, :4], "labels": rows[:, 4].long()}
