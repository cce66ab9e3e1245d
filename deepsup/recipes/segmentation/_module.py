"""Scores segmentations at the labels' own size, and writes them to files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, rescale
from deepsup._batch_labels import labels_among
from deepsup._extras import require
from deepsup._lightning_private import trainer_of
from deepsup.losses import BalancedBCE, DiceBCE
from deepsup.recipes._data._pairing import channel_files
from deepsup.recipes._data.files._folders import IMAGE_SUFFIXES, VOLUME_SUFFIXES, is_volume
from deepsup.recipes._data.files._volumes import check_same_grid
from deepsup.recipes._module import RecipeModule
from deepsup.recipes.segmentation._class_scores import HD95, ClassScores
from deepsup.recipes.segmentation._data import SegmentationData
from deepsup.recipes.segmentation._dice import ForegroundDice
from deepsup.recipes.segmentation._inference._padding import Padding
from deepsup.recipes.segmentation._inference._results import (
    class_logits,
    top_classes,
    write_labels,
    write_probabilities,
)
from deepsup.recipes.segmentation._inference._windows import enlarged, needs_windows, slide
from deepsup.recipes.segmentation._reading import Reading
from deepsup.recipes.segmentation._transforms import Steps, Transforms


class SegmentationModule(RecipeModule):
    """Trains a network of class logits on ``SegmentationData``, and logs ``dice``, ``miou`` and each class's scores.

    It learns from the Trainer's data module what the classes are called and how files are read, and its checkpoints
    keep that for ``predict_file``.

    Args:
        spatial_dims: 2 if ``predict_file`` is to read images, 3 for NIfTI volumes.
        window: Outside training, a larger input is covered by windows of this size. ``None`` takes it whole.
        ignore_index: The label of pixels that the score leaves out: the data's and the loss's.
        hd95: Also log the 95th percentile of the Hausdorff distance.
        size_divisor: Outside training, pad each side to a multiple of this. ``None`` pads where the network fails.
        transform: The data's, for ``predict_file``: a checkpoint can't hold it.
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
        hd95: bool = False,
        size_divisor: int | None = None,
        transform: Steps = None,
        **options: Any,
    ) -> None:
        if spatial_dims not in (2, 3):
            raise ValueError(f"module.spatial_dims must be 2 (images) or 3 (volumes), got {spatial_dims}.")
        if window is not None and (len(window) != spatial_dims or min(window) < 1):
            raise ValueError(f"With spatial_dims={spatial_dims}, module.window needs as many positive sides: {window}.")
        if hd95:
            require("monai.metrics", "recipes")
        options.setdefault("metrics", {"dice": ForegroundDice(ignore_index, _takes_logits(criterion))})
        options["metrics_at"] = options.get("metrics_at") or "head"  # metric_inputs enlarges it, as its windows require
        super().__init__(criterion, model, **options)
        self._ignore_index = ignore_index
        self.spatial_dims, self.window, self.hd95 = spatial_dims, window, bool(hd95)
        self.input_suffixes = IMAGE_SUFFIXES if spatial_dims == 2 else VOLUME_SUFFIXES
        if size_divisor is not None and (size_divisor < 1 or any(side % size_divisor for side in window or ())):
            raise ValueError(f"module.size_divisor must be 1 or more and divide module.window, but is {size_divisor}.")
        self._size_divisor, self._padding = size_divisor, Padding(size_divisor)
        self._case_transform = Transforms(transform, "data.transform")

    def configure_metrics(self, stage: str) -> Any:
        """``metrics=None`` turns the recipe's own off too."""
        return super().configure_metrics(stage) if DeepSupervisionModule.configure_metrics(self, stage) else None

    def _own_metrics(self, stage: str) -> dict[str, Metric]:
        settings = (self._about_data().get("names", ()), self._ignore_index, _takes_logits(self.criterion))
        own: dict[str, Metric] = {"dice": ForegroundDice(*settings[1:]), "miou": ClassScores(*settings)}
        return own | ({"hd95": HD95(*settings)} if self.hd95 else {})

    def infer(self, *inputs: Any) -> Any:
        """Every output. On an input larger than ``window``, each map is blended from windows at its own size."""
        whole = super().infer

        def run(*inputs: Any) -> Any:
            if self.window is None or not needs_windows(inputs, self.window):
                return whole(*inputs)
            return slide(self, inputs[0], self.window)

        return self._padding.run(run, inputs, self.spatial_dims, self.window)

    def _predicted_head(self, arguments: tuple[Any, ...], *, whole: bool = False) -> Any:
        """Windows blend no other head, unless ``infer`` is overridden, which may need them all."""
        predict, is_ours = super()._predicted_head, getattr(self.infer, "__func__", None) is SegmentationModule.infer
        if self.window is None or not is_ours or not needs_windows(arguments, self.window):
            return predict(arguments, whole=whole)
        run = partial(slide, lambda patch: predict((patch,), whole=True), window=self.window, lean=True)
        return self._padding.run(run, arguments, self.spatial_dims, self.window)

    def metric_inputs(self, head: Tensor, target: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        """The head enlarged to the whole labels, so that all heads are judged on the same pixels."""
        images, labels = self.split_batch(batch)
        labels = labels_among(labels)
        size = labels.shape[2 - head.ndim :]
        about = self._about_data()
        is_resized = isinstance(images, Tensor) and (self._case_transform or about.get("reading", {}).get("spacing"))
        return _at_size(head.float(), images.shape[2:] if is_resized else size, size, self.window), labels

    @torch.no_grad()
    def predict_file(self, source: Path, destination: Path, probabilities: bool = False) -> Path:
        """Write each pixel's class: a palette PNG for an image, NIfTI on the same grid for a volume.

        Args:
            source: Where each channel has a file, the first of them.
            probabilities: Also write those of all classes.
        """
        image, size = self._read_case(source)
        seen, head = image.shape[1:], self.predict_step((image[None].to(self.device), None))
        del image
        logits = class_logits(head, len(size), _takes_logits(self.criterion))
        enlarge = partial(_at_size, seen=seen, size=size, window=self.window)
        if probabilities:
            write_probabilities(logits, enlarge, source, destination)
        labels = top_classes(logits, enlarge)
        del head, logits
        return write_labels(labels, self._about_data().get("label_values", []), source, destination)

    def _about_data(self) -> dict[str, Any]:
        about, data = super()._about_data(), getattr(trainer_of(self), "datamodule", None)
        if not isinstance(data, SegmentationData):
            return about
        self._case_transform = data._transform  # noqa: SLF001
        before, now = self._trained_on.get("label_values", []), about["label_values"]
        if before[: len(now)] != now[: len(before)]:
            raise ValueError(
                f"The checkpoint's classes were stored as {before}, but this data's are {now}. "
                f"If they are the same classes, set 'data.label_values={str(before).replace(' ', '')}'."
            )
        return about

    def _about_export(self) -> dict[str, Any]:
        about = self._about_data()
        reading = Reading(**about.get("reading", {}))
        preparation = {
            "resize": None,
            "channels": reading.channels,
            "intensity_window": reading.window,
            "standardize": reading.standardize and self.spatial_dims == 3,
            "spacing": reading.spacing,
            "has_transform": about.get("has_transform", False),
            "mean": reading.mean,
            "std": reading.std,
            "size_divisor": self._size_divisor,
            "sliding_window": self.window,
        }
        classes = {key: about.get(key, []) for key in ("names", "label_values")}
        return {"task": "segmentation", **classes, "preparation": preparation}

    def _read_case(self, source: Path) -> tuple[Tensor, torch.Size]:
        """The network's input, and the size that the case has in its files."""
        about = self._about_data()
        if about.get("has_transform") and not self._case_transform:
            raise ValueError("The network was trained with a data.transform. Give it to the module as transform= too.")
        reading = Reading(**about.get("reading", {}))
        files = channel_files(source, len(reading.channels), reading.is_numbered)
        for file in files[1:] if is_volume(source) else ():
            check_same_grid(source, file)
        image = reading.read(files, as_format_1=about.get("is_format_1", False))
        if len(image) != (channels := sum(reading.channels) or getattr(self.model, "in_channels", len(image))):
            raise ValueError(
                f"{source} has {len(image)} channels, but the network takes {channels}. "
                "Give it the channels that it was trained on."
            )
        size, (image, affine) = image.shape[1:], reading.resampled(image, source)
        return reading.normalised(self._case_transform.of_image(image, affine)), size

    def _numbers_its_channels(self) -> bool:
        return bool(self._about_data().get("reading", {}).get("is_numbered"))


def _at_size(head: Tensor, seen: Sequence[int], size: Sequence[int], window: Sequence[int] | None) -> Tensor:
    """A head of an input of the size ``seen``, which a transform has made of a case of ``size``."""
    head = enlarged(head, seen, window)
    return head if tuple(seen) == tuple(size) else rescale(head, size, "linear")


def _takes_logits(criterion: DeepSupervisionLoss) -> bool | None:
    """True if a loss is known to put the heads through a sigmoid. MONAI's and smp's have an attribute for it."""
    is_known = isinstance(criterion, nn.Module) and any(
        isinstance(part, BalancedBCE | DiceBCE | nn.BCEWithLogitsLoss)
        or any(getattr(part, flag, None) is True for flag in ("sigmoid", "from_logits"))
        for part in criterion.modules()
    )
    return is_known or None
