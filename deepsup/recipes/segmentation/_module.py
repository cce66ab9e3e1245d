"""Scores segmentations at the labels' own size, and writes them to files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, rescale
from deepsup.recipes._files import IMAGE_SUFFIXES, read_image
from deepsup.recipes._metrics import beside
from deepsup.recipes.segmentation._dice import ForegroundDice
from deepsup.recipes.segmentation._masks import write_mask
from deepsup.recipes.segmentation._volumes import VOLUME_SUFFIXES, read_volume, write_label_volume
from deepsup.recipes.segmentation._windows import slide


class SegmentationModule(DeepSupervisionModule):
    """Trains a network of class logits on ``SegmentationData``, and logs ``ForegroundDice`` as ``dice``.

    Args:
        spatial_dims: 2 if ``predict_file`` is to read pictures, 3 for NIfTI volumes.
        window: Outside training, a larger input is covered by windows of this size. ``None`` takes it whole.
        ignore_index: The label of pixels that the score leaves out: the data's and the loss's.
        options: As for ``DeepSupervisionModule``.

    >>> from deepsup.losses import DiceCE
    >>> from deepsup.recipes.segmentation import UNet
    >>> criterion = DeepSupervisionLoss(DiceCE(), weights="halving")
    >>> SegmentationModule(criterion, UNet(3, 1, 2), spatial_dims=3, window=(64, 64, 64)).input_suffixes
    ('.nii.gz', '.nii')
    """

    def __init__(
        self,
        criterion: DeepSupervisionLoss,
        model: nn.Module | None = None,
        *,
        spatial_dims: int = 2,
        window: Sequence[int] | None = None,
        ignore_index: int | None = None,
        **options: Any,
    ) -> None:
        if spatial_dims not in (2, 3):
            raise ValueError(f"module.spatial_dims must be 2 (images) or 3 (volumes), got {spatial_dims}.")
        if window is not None and (len(window) != spatial_dims or min(window) < 1):
            raise ValueError(f"With spatial_dims={spatial_dims}, module.window needs as many positive sides: {window}.")
        options.setdefault("metrics", {"dice": ForegroundDice(ignore_index)})
        super().__init__(criterion, model, **options)
        self._ignore_index = ignore_index
        self.spatial_dims, self.window = spatial_dims, window
        self.input_suffixes: tuple[str, ...] = IMAGE_SUFFIXES if spatial_dims == 2 else VOLUME_SUFFIXES

    def configure_metrics(self, stage: str) -> Any:
        given = super().configure_metrics(stage)
        return given and beside(given, {"dice": ForegroundDice(self._ignore_index)}, self, SegmentationModule)

    def infer(self, *inputs: Any) -> Any:
        return self(*inputs) if self.window is None else slide(self, inputs[0], self.window)

    def metric_inputs(self, head: Tensor, target: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        """The head enlarged to the whole labels, so that all heads are judged on the same pixels."""
        labels = self.split_batch(batch)[1]
        return rescale(head.float(), labels.shape[2 - head.ndim :], "linear"), labels

    def predict_file(self, source: Path, destination: Path) -> Path:
        """Write each pixel's class: a palette PNG for a picture, NIfTI on the same grid for a volume."""
        image = read_image(source) if self.spatial_dims == 2 else read_volume(source)
        if len(image) != (channels := getattr(self.model, "in_channels", len(image))):
            raise ValueError(
                f"{source} has {len(image)} channels, but the network takes {channels}. "
                "Give it the channels that it was trained on."
            )
        logits = self.predict_step((image[None].to(self.device), None))
        labels = rescale(logits[0], image.shape[1:], "linear").argmax(0).cpu()
        if self.spatial_dims == 2:
            write_mask(labels, path := destination.with_name(destination.name + ".png"))
        else:
            write_label_volume(labels, path := destination.with_name(destination.name + ".nii.gz"), like=source)
        return path
