"""The data module: a user's folder, or synthetic cases."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from deepsup.recipes._data._base import CaseData
from deepsup.recipes._data._case import Case, Listing
from deepsup.recipes._data._layouts import folder_of, read_layout
from deepsup.recipes._data._preview import CaseStatistics, Drawing
from deepsup.recipes._data._split import Folding
from deepsup.recipes._data.files._folders import IMAGE_SUFFIXES, VOLUME_SUFFIXES, read_each, stem_of, tell
from deepsup.recipes._data.files._volumes import ras_affine, read_volume, spacing_of
from deepsup.recipes.segmentation._cases import CaseFiles, Cases
from deepsup.recipes.segmentation._headers import channels_of, check_case
from deepsup.recipes.segmentation._labels._counting import count_classes
from deepsup.recipes.segmentation._labels._legend import Legend, read_legend
from deepsup.recipes.segmentation._labels._numbering import Numbering
from deepsup.recipes.segmentation._patches import RandomPatches
from deepsup.recipes.segmentation._reading import Reading
from deepsup.recipes.segmentation._synthetic import SYNTHETIC_CHANNELS, SYNTHETIC_NAMES, SyntheticCases
from deepsup.recipes.segmentation._transforms import Steps, Transforms

_Example = tuple[Tensor, Tensor]
_KINDS = {2: (IMAGE_SUFFIXES, (*IMAGE_SUFFIXES, ".gif")), 3: (VOLUME_SUFFIXES, VOLUME_SUFFIXES)}


class SegmentationData(CaseData):
    """Batches ``(images (B, C, *S), labels (B, *S))``: random patches in training, else whole cases.

    Validation takes ``val_root``, or the data set's own split, or else a fold. Without a test split there is no test.
    Checkpoints keep the cases of each split, and what was found in the files.

    Args:
        root: A data set, in one of the manual's layouts. ``None`` draws synthetic cases of about the patch's size.
        val_root: A second such folder, for validation. Alone, it can only be scored.
        patch_size: Two sides for images, or three for NIfTI volumes.
        num_classes: Background included. ``None`` reads every label file to count them.
        ignore_index: The label of pixels that nobody labelled. By default the data set's, if it implies one.
        flip_axes: The spatial axes along which a training patch may be mirrored.
        warp: How far a training patch may be turned (in radians), zoomed and sheared; 0 for not at all.
        cache: Read every case before training and keep it in memory.
        batch_size: For training. Cases from a folder differ in size, so they are scored one at a time.
        images: A folder or a pattern, from each root. ``None`` looks for the usual names.
        labels: Likewise.
        test_root: A third such folder, for the test.
        fold: Of ``folds``, or of nnU-Net's ``splits_final.json``. By default the last of five, or that file's first.
        group: What keeps cases on one side: ``"folder"``, ``"case"``, a CSV column, or a regular expression.
        class_names: By default those of ``dataset.json`` or ``labelmap.txt``.
        label_values: The number or the colour that the files hold for each class, or several of them as
            ``{"name": …, "values": […]}``.
        spacing: The millimetres that volumes are resampled to: one number or three. ``"median"`` is the training
            split's, and ``None`` leaves them.
        standardize: Bring each volume to mean 0 and deviation 1. ``None``: unless a window or a mean is stated.
        in_channels: How many bands of an image to read. By default grey and colour give three.
        mean: Of each channel. It is subtracted last, and the image divided by ``std``.
        intensity_window: The stored values that become 0 and 1, as for CT.
        transform: For every split and for prediction. It may resize, and change the image's values.
        augment: For training, on the whole case, before a patch is cut.
        verify: Read every file before training, so that a broken one is named at once.

    >>> data = SegmentationData(patch_size=(32, 32), batch_size=4)
    >>> images, labels = next(iter(data.train_dataloader()))
    >>> tuple(images.shape), tuple(labels.shape), data.num_classes
    ((4, 3, 32, 32), (4, 32, 32), 5)
    """

    _counted = "pixels"

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        patch_size: Sequence[int],
        val_root: str | Path | None = None,
        num_classes: int | None = None,
        ignore_index: int | None = None,
        flip_axes: Sequence[int] = (),
        warp: float = 0.0,
        cache: bool = False,
        batch_size: int = 2,
        num_workers: int = 0,
        images: str | Path | None = None,
        labels: str | Path | None = None,
        test_root: str | Path | None = None,
        fold: int | None = None,
        folds: int | None = None,
        group: str | None = None,
        class_names: Sequence[str] | None = None,
        label_values: Sequence[Any] | None = None,
        spacing: float | Sequence[float] | str | None = "median",
        standardize: bool | None = None,
        in_channels: int | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        intensity_window: Sequence[float] | None = None,
        transform: Steps = None,
        augment: Steps = None,
        verify: bool = True,
    ) -> None:
        sources = {"root": root, "val_root": val_root, "test_root": test_root, "images": images, "labels": labels}
        folding = Folding(fold, folds, group)
        super().__init__(sources, folding, verify=verify, batch_size=batch_size, num_workers=num_workers)
        self.spatial_dims = len(patch_size)
        _check_patches(patch_size, flip_axes, warp)
        if num_classes is not None and num_classes < 2:
            raise ValueError(f"data.num_classes counts the background too, so it is 2 or more, not {num_classes}.")
        if label_values is not None and num_classes not in (None, len(label_values)):
            raise ValueError(f"data.label_values has {len(label_values)} classes. Leave data.num_classes out.")
        if isinstance(class_names, str):
            raise TypeError("data.class_names is a list, as in 'data.class_names=[background,liver]'.")
        self._refuse_if_synthetic(
            {"label_values": label_values, "in_channels": in_channels, "intensity_window": intensity_window}
        )
        if self.synthetic and (num_classes or math.inf) < (drawn := len(SYNTHETIC_NAMES[self.spatial_dims])):
            raise ValueError(
                f"Synthetic cases have {drawn} classes, not {num_classes}. "
                "Set data.root to your own folder, or leave data.num_classes out."
            )
        self.val_root, self.cache = self._path("val_root"), cache
        self.patch_size, self.flip_axes, self.warp = tuple(patch_size), tuple(flip_axes), warp
        self._stated_classes, self._stated_names, self._stated_values = num_classes, class_names, label_values
        self._stated_void, self._stated_channels = ignore_index, in_channels
        self._has_volumes = self.spatial_dims == 3 and not self.synthetic
        self._spacing, self._standardize = _checked_spacing(spacing, standardize, self._has_volumes), standardize
        self._transform, self._augment = Transforms(transform, "data.transform"), Transforms(augment, "data.augment")
        self._intensities = Reading.stated(intensity_window, mean, std)

    @property
    def in_channels(self) -> int:
        """What the network gets: by default 3 for 2D images, and for volumes the length of their fourth axis, or 1."""
        if not self._transform:
            return sum(self._values.channels)
        cases = None if self.synthetic else [self._first_case]
        return len(self._whole("val", cases, self._values, trains=False)[0][0])

    @property
    def num_classes(self) -> int:
        """The number of classes, background included: as given, or else as the labels show."""
        return self._stated_classes or len(self._numbering.values)

    @property
    def class_names(self) -> list[str]:
        """The classes' names, background included: as given, or else as the data set names them."""
        return self._numbering.class_names(self._stated_names)

    @property
    def ignore_index(self) -> int | None:
        """The void label, as given or as the data set implies. Give it to the loss and to the module."""
        return self._numbering.ignore_index if self._stated_void is None else self._stated_void

    def _folder(self, key: str) -> Path:
        if not (root := super()._folder(key)).is_dir():
            raise FileNotFoundError(f"There is no folder {root}. Check data.{key}.")
        return root if self._sources["images"] or self._sources["labels"] else folder_of(root)

    def _list(self, key: str) -> Listing:
        roots = {name: root for name in ("root", "val_root", "test_root") if (root := self._path(name)) is not None}
        cases = read_layout(
            self._folder(key),
            _KINDS[self.spatial_dims],
            self._sources["images"],
            self._sources["labels"],
            with_test=key != "val_root",
            other_roots=[root for name, root in roots.items() if name != key and (root != roots[key] or key != "root")],
            advice="If one holds the labels or a split, set data.labels, data.val_root or data.test_root.",
        )
        return Listing(cases if key == "root" else [case._replace(name=f"{key}/{case.name}") for case in cases])

    @property
    def _first_case(self) -> Case:
        return next(iter(self._listed.values()))

    @cached_property
    def _values(self) -> Reading:
        """All of the reading but the resampling, for which the split must be known."""
        if self.synthetic:
            return self._intensities._replace(channels=(SYNTHETIC_CHANNELS[self.spatial_dims],))
        standardize = self._found.get("standardize") if self._standardize is None else self._standardize
        if standardize is None and self._has_volumes and self._transform and self._intensities.standardize:
            raise ValueError(
                "Beside a data.transform, say whether each volume is first brought to mean 0 and deviation 1. Set "
                "data.standardize=true, or false if the transform needs the stored values, as a CT window does."
            )
        cases = self._listed.values()
        is_numbered = any(not case.alias.endswith("0000") for case in cases) and all(
            stem_of(case.images[0]).endswith("_0000") for case in cases
        )
        return self._intensities._replace(
            channels=channels_of(self._first_case, self._stated_channels),
            is_numbered=is_numbered,
            standardize=self._intensities.standardize if standardize is None else standardize,
        )

    @cached_property
    def _reading(self) -> Reading:
        def median() -> list[float]:
            cases = self._splits.get("train") or [case for each in self._splits.values() for case in each]
            spacings = read_each(lambda case: spacing_of(ras_affine(case.images[0])), cases, "for their spacing")
            return [float(side) for side in np.median(spacings, 0)]

        spacing = self._remembered("spacing", median) if isinstance(self._spacing, str) else self._spacing
        if spacing is not None:
            tell(f"Volumes are resampled to {' × '.join(f'{side:.4g}' for side in spacing)} mm.")
        return self._values._replace(spacing=spacing)

    @cached_property
    def _numbering(self) -> Numbering:
        if self.synthetic:
            names = dict(enumerate(SYNTHETIC_NAMES[self.spatial_dims]))
            return Numbering.stated(self._stated_classes or len(names), self._stated_void, Legend(by_value=names))
        legend, void = read_legend(self._folder(next(iter(self._listings))), self._first_case.labels), self._stated_void
        if self._stated_values is not None:
            numbering = Numbering.listed(self._stated_values, void, legend)
        elif self._stated_classes is not None:
            numbering = Numbering.stated(self._stated_classes, void, legend)
        else:
            if void is not None and self._found.get("numbering", {}).get("ignore_index") != void:
                self._found.pop("numbering", None)
            numbering = Numbering(**self._remembered("numbering", lambda: asdict(self._found_numbering(legend))))
        is_a_class = legend.ignore_index in (*numbering.values, *numbering.merged, *range(len(numbering.values)))
        if numbering.ignore_index is None and not is_a_class and "is_format_1" not in self._found:
            numbering = replace(numbering, ignore_index=legend.ignore_index)
        numbering.announce(numbering.class_names(self._stated_names))
        return numbering

    def _found_numbering(self, legend: Legend) -> Numbering:
        if (values := self._found.get("label_values")) is not None:
            return Numbering.as_trained(values, self._found["names"] or (), self._stated_void)
        void = legend.ignore_index if self._stated_void is None else self._stated_void
        if legend.is_complete:
            return Numbering.listed(list(legend.by_value), void, legend)
        paths = [case.labels for case in self._listed.values()]
        return count_classes(paths, void, legend).with_room_for(self._stated_names)

    def _verify(self, case: Case) -> None:
        check_case(case, self._values.channels, self._stated_channels)
        if not self.cache:  # which reads them next
            self._values.read(case.images)
            self._numbering.read(case.labels)

    def _dataset(self, split: str, cases: list[Case] | None, *, trains: bool) -> Dataset[_Example]:
        whole = self._whole(split, cases, self._reading, trains=trains)
        if self.cache and cases is not None:
            whole.keep()
        options: dict[str, Any] = {"flip_axes": self.flip_axes, "warp": self.warp, "ignore_index": self.ignore_index}
        return RandomPatches(whole, self.patch_size, **options) if trains else whole

    def _whole(self, split: str, cases: list[Case] | None, reading: Reading, *, trains: bool) -> Cases:
        check = partial(check_case, channels=reading.channels, in_channels=self._stated_channels)
        source = (
            SyntheticCases(split, self.patch_size)
            if cases is None
            else CaseFiles(cases, self._numbering, None if self._verifies else check, "is_format_1" in self._found)
        )
        return Cases(source, reading, self._transform, self._augment if trains else None)

    def _loader(self, dataset: Any, *, trains: bool, **options: Any) -> DataLoader[_Example]:
        if not trains:
            dataset.with_spacing = getattr(getattr(self.trainer, "lightning_module", None), "hd95", False) is True
        return super()._loader(dataset, trains=trains, **({} if trains or self.synthetic else {"batch_size": 1}))

    def _described(self) -> dict[str, Any]:
        classes = {"names": self.class_names, "label_values": self._numbering.label_values}
        reading = {"reading": self._reading._asdict(), "has_transform": bool(self._transform)}
        return super()._described() | reading | classes

    def _statistics(self, case: Case) -> CaseStatistics:
        labels, counts = (each.tolist() for each in self._numbering.read(case.labels).unique(return_counts=True))
        names = [*self.class_names, "ignored"]
        by_name = {
            names[-1 if label == self.ignore_index else label]: n for label, n in zip(labels, counts, strict=True)
        }
        if not self._has_volumes:
            return CaseStatistics.of(by_name, self._values.read(case.images))
        stored = torch.cat([read_volume(file) for file in case.images])
        return CaseStatistics.of(by_name, stored, spacing_of(ras_affine(case.images[0])).tolist())

    def _drawing(self, sample: _Example) -> Drawing:
        """Of a volume, the axial slice with the most foreground, front up."""
        image, labels = sample
        labels = labels if self.ignore_index is None else labels.masked_fill(labels == self.ignore_index, -1)
        if labels.ndim == 3:
            areas = (labels > 0).sum((0, 1))
            level = int(areas.argmax()) if areas.any() else len(areas) // 2
            image, labels = image[..., level].rot90(1, (1, 2)), labels[..., level].rot90()
        return Drawing(image, labels)


def _checked_spacing(spacing: Any, standardize: bool | None, has_volumes: bool) -> list[float] | str | None:
    if not has_volumes and (standardize or spacing not in ("median", None)):
        raise ValueError("data.spacing and data.standardize are for NIfTI files. Leave them out.")
    if spacing in ("median", None):
        return spacing if has_volumes else None
    sides = list(spacing) if isinstance(spacing, Sequence) else [spacing] * 3
    if len(sides) != 3 or not all(isinstance(side, int | float) and side > 0 for side in sides):
        raise ValueError(f"data.spacing is median, null, or millimetres, as in 1.5 or [1,1,3], not {spacing!r}.")
    return [float(side) for side in sides]


def _check_patches(patch_size: Sequence[int], flip_axes: Sequence[int], warp: float) -> None:
    if len(patch_size) not in (2, 3) or min(patch_size) < 1:
        raise ValueError(f"data.patch_size needs two or three sides of 1 or more, got {list(patch_size)}.")
    if not set(flip_axes) <= set(range(len(patch_size))):
        raise ValueError(f"data.flip_axes are numbered 0 to {len(patch_size) - 1}, got {list(flip_axes)}.")
    if not 0 <= warp <= 0.5:
        raise ValueError(f"data.warp must lie between 0 and 0.5, got {warp}.")
