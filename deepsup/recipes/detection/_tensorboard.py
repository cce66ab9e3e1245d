"""Found boxes in TensorBoard."""

from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor
from torchvision.transforms.v2.functional import resize
from torchvision.utils import draw_bounding_boxes, make_grid

from deepsup import gather
from deepsup.recipes.detection._grid import Objects, find_objects

_SIDE = 224  # of a panel: room for the names


class BoxImages(Callback):
    """Draws a ``DetectionModule``'s first validation batch, up to ``samples`` images.

    The labels have the tag ``boxes/true``, and what each head finds has ``boxes/<head>``.
    """

    def __init__(self, samples: int = 4) -> None:
        self.samples = samples

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx or dataloader_idx or trainer.sanity_checking:
            return
        images, true = (part[: self.samples] for part in batch)
        names, by_tag = pl_module.class_names, {"true": true}
        for head, grids in gather(pl_module.infer(images)).items():
            by_tag[head] = [find_objects(grid, len(names), pl_module.min_score) for grid in grids]
        for board in (logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)):
            for tag, objects in by_tag.items():
                panels = [_panel(image, each, names) for image, each in zip(images, objects, strict=True)]
                board.experiment.add_image(f"boxes/{tag}", make_grid(panels, nrow=4), trainer.global_step)


def _panel(image: Tensor, objects: Objects, names: list[str]) -> Tensor:
    panel: Tensor = resize(image.float().cpu(), [_SIDE, _SIDE]).clamp(0, 1)
    captions = [names[label] for label in objects["labels"]]
    if "scores" in objects:
        captions = [f"{name} {score:.2f}" for name, score in zip(captions, objects["scores"], strict=True)]
    if captions:
        panel = draw_bounding_boxes(panel, objects["boxes"].cpu() * (_SIDE - 1), captions, colors="white")
    return panel
