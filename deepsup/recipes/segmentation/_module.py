"""Scores segmentations at the labels' own size, and writes them to files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, SupervisionError
from deepsup.recipes._files import IMAGE_SUFFIXES, read_image
from deepsup.recipes._metrics import beside
from deepsup.recipes.segmentation._dice import ForegroundDice
from deepsup.recipes.segmentation._masks import write_mask
from deepsup.recipes.segmentation._volumes import VOLUME_SUFFIXES, read_volume, write_label_volume
from deepsup.recipes.segmentation._windows import enlarged, needs_windows, slide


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
        """Every output. On an input larger than ``window``, each map is blended from windows at its own size."""
        if self.window is None or not needs_windows(inputs, self.window):
            return super().infer(*inputs)
        return slide(self, inputs[0], self.window)

    def _predicted_head(self, arguments: tuple[Any, ...], *, whole: bool = False) -> Any:
        """Windows blend no other head, unless ``infer`` is overridden, which may need them all."""
        predict, is_ours = super()._predicted_head, getattr(self.infer, "__func__", None) is SegmentationModule.infer
        if self.window is None or not is_ours or not needs_windows(arguments, self.window):
            return predict(arguments, whole=whole)
        return slide(lambda patch: predict((patch,), whole=True), arguments[0], self.window, lean=True)

    def metric_inputs(self, head: Tensor, target: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        """The head enlarged to the whole labels, so that all heads are judged on the same pixels."""
        labels = self.split_batch(batch)[1]
        return enlarged(head.float(), labels.shape[2 - head.ndim :], self.window), labels

    @torch.no_grad()
    def predict_file(self, source: Path, destination: Path) -> Path:
        """Write each pixel's class: a palette PNG for a picture, NIfTI on the same grid for a volume."""
        image = read_image(source) if self.spatial_dims == 2 else read_volume(source)
        if len(image) != (channels := getattr(self.model, "in_channels", len(image))):
            raise ValueError(
                f"{source} has {len(image)} channels, but the network takes {channels}. "
                "Give it the channels that it was trained on."
            )
        size, logits = image.shape[1:], self.predict_step((image[None].to(self.device), None))
        del image
        labels = _top_classes(logits, size, self.window).cpu()
        del logits
        if self.spatial_dims == 2:
            write_mask(labels, path := destination.with_name(destination.name + ".png"))
        else:
            write_label_volume(labels, path := destination.with_name(destination.name + ".nii.gz"), like=source)
        return path


def _top_classes(logits: Any, size: torch.Size, window: Sequence[int] | None) -> Tensor:
    """The argmax of logits ``(1, C, *S)`` enlarged to ``size``, with one class enlarged at a time."""
    if not isinstance(logits, Tensor) or logits.ndim != len(size) + 2:
        found = f"has the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else "holds several"
        raise SupervisionError(
            f"Labels need one map of logits (B, C, *S), but the head to predict with {found}. Name a map with head=, "
            "or with the criterion's main=."
        )
    classes = logits[0]
    labels = torch.zeros(size, dtype=torch.uint8 if len(classes) <= 256 else torch.int32, device=classes.device)
    best = enlarged(classes[0], size, window).clone(memory_format=torch.contiguous_format)
    for label in range(1, len(classes)):
        scores = enlarged(classes[label], size, window)
        labels.masked_fill_(scores > best, label)
        best.clamp_(min=scores)
    return labels
