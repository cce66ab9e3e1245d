"""The data module: a user's folder, or synthetic cases."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch import Tensor
from torch.utils.data import DataLoader

from deepsup.recipes._files import stem_of
from deepsup.recipes._layouts import Layout
from deepsup.recipes._loading import make_loader
from deepsup.recipes.segmentation._cases import CaseFiles, Cases
from deepsup.recipes.segmentation._folders import check_cases
from deepsup.recipes.segmentation._legend import Legend, read_legend
from deepsup.recipes.segmentation._numbering import Numbering
from deepsup.recipes.segmentation._patches import RandomPatches
from deepsup.recipes.segmentation._reading import Reading
from deepsup.recipes.segmentation._splitting import Sources, find_splits
from deepsup.recipes.segmentation._synthetic import SYNTHETIC_CHANNELS, SYNTHETIC_NAMES, SyntheticCases
from deepsup.recipes.segmentation._transforms import Steps, Transforms

_Example = tuple[Tensor, Tensor]


class SegmentationData(pl.LightningDataModule):
    """Batches ``(images (B, C, *S), labels (B, *S))``: random patches in training, else whole cases.

    Validation takes ``val_root``, or the data set's own split, or else a fold. Without a test split, testing uses
    the validation cases, and ``tests_on_val`` says so.

    Args:
        root: A data set, in one of the manual's layouts. ``None`` draws synthetic cases of about the patch's size.
        val_root: A second such folder, for validation. Alone, it can only be scored.
        patch_size: Two sides for pictures, or three for NIfTI volumes.
        num_classes: Background included. ``None`` reads every label file to count them.
        ignore_index: The label of pixels that nobody labelled.
        flip_axes: The spatial axes along which a training patch may be mirrored.
        warp: How far a training patch may be turned (in radians), zoomed and sheared; 0 for not at all.
        cache: Read every case before training and keep it in memory.
        batch_size: For training. Cases from a folder differ in size, so they are scored one at a time.
        images: A folder or a pattern, from each root. ``None`` looks for the usual names.
        labels: Likewise.
        test_root: A third such folder, for the test.
        fold: Of ``folds``, or of nnU-Net's ``splits_final.json``. By default the last of five: every fifth case.
        class_names: By default those of ``dataset.json`` or ``labelmap.txt``.
        label_values: The number or the colour that the files hold for each class.
        in_channels: How many bands of a picture to read. By default grey and colour give three.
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
        class_names: Sequence[str] | None = None,
        label_values: Sequence[int] | Sequence[Sequence[int]] | None = None,
        in_channels: int | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        intensity_window: Sequence[float] | None = None,
        transform: Steps = None,
        augment: Steps = None,
        verify: bool = True,
    ) -> None:
        super().__init__()
        self.spatial_dims = len(patch_size)
        _check_patches(patch_size, flip_axes, warp)
        if num_classes is not None and num_classes < 2:
            raise ValueError(f"data.num_classes counts the background too, so it is 2 or more, not {num_classes}.")
        if label_values is not None and num_classes not in (None, len(label_values)):
            raise ValueError(f"data.label_values has {len(label_values)} classes. Leave data.num_classes out.")
        if isinstance(class_names, str):
            raise TypeError("data.class_names is a list, as in 'data.class_names=[background,liver]'.")
        self.root, self.val_root, test = (_path(each) for each in (root, val_root, test_root))
        places = (None if each is None else str(each) for each in (images, labels))
        self._sources = Sources(self.root, self.val_root, test, next(places), next(places), fold, folds)
        self.synthetic = self.root is None and self.val_root is None and test is None
        if self.synthetic:
            of_files = {"label_values": label_values, "in_channels": in_channels, "intensity_window": intensity_window}
            _check_synthetic(self._sources._asdict() | of_files, num_classes, self.spatial_dims)
        self.patch_size, self.flip_axes, self.warp = tuple(patch_size), tuple(flip_axes), warp
        self.ignore_index, self.cache, self._verify = ignore_index, cache, verify
        self.batch_size, self.num_workers = batch_size, num_workers
        self._stated_classes, self._stated_names, self._stated_values = num_classes, class_names, label_values
        self._stated_channels = in_channels
        self._transform, self._augment = Transforms(transform, "data.transform"), Transforms(augment, "data.augment")
        self._intensities = Reading.stated(intensity_window, mean, std, has_transform=bool(self._transform))
        self._splits: dict[str, Cases] = {}

    @property
    def in_channels(self) -> int:
        """What the network gets: by default 3 for pictures, and for volumes the length of their fourth axis, or 1."""
        if not self._transform:
            return sum(self._reading.channels)
        return len(self._cases(next(iter(self._layout.splits)) if not self.synthetic else "val", False)[0][0])

    @property
    def num_classes(self) -> int:
        """As given, or else as the labels show; background included."""
        return self._stated_classes or len(self._numbering.values)

    @property
    def class_names(self) -> list[str]:
        """As given, or else as the data set names them; background included."""
        return self._numbering.class_names(self._stated_names)

    @cached_property
    def tests_on_val(self) -> bool:
        return not self.synthetic and "test" not in self._layout.splits

    def setup(self, stage: str | None = None) -> None:
        # A fault in the files shows now, and not at the first validation or after the last epoch.
        if stage == "fit":
            self._split("train")
        for split in ("val", "test"):
            if (self.synthetic or split in self._layout.splits) and stage != {"val": "test", "test": "validate"}[split]:
                self._split(split)

    def train_dataloader(self) -> DataLoader[_Example]:
        patches = RandomPatches(
            self._split("train"),
            self.patch_size,
            flip_axes=self.flip_axes,
            warp=self.warp,
            ignore_index=self.ignore_index,
        )
        return make_loader(self, patches, self.batch_size, trains=True)

    def val_dataloader(self) -> DataLoader[_Example]:
        return self._whole(self._split("val"))

    def test_dataloader(self) -> DataLoader[_Example]:
        return self.val_dataloader() if self.tests_on_val else self._whole(self._split("test"))

    @cached_property
    def _layout(self) -> Layout:
        return find_splits(self._sources, self.spatial_dims)

    @cached_property
    def _reading(self) -> Reading:
        if self.synthetic:
            return self._intensities._replace(channels=(SYNTHETIC_CHANNELS[self.spatial_dims],))
        cases = [case for split in self._layout.splits.values() for case in split]
        is_numbered = any(not case.name.endswith("0000") for case in cases) and all(
            stem_of(case.images[0]).endswith("_0000") for case in cases
        )
        return self._intensities._replace(channels=check_cases(cases, self._stated_channels), is_numbered=is_numbered)

    @cached_property
    def _numbering(self) -> Numbering:
        if self.synthetic:
            names = SYNTHETIC_NAMES[self.spatial_dims]
            return Numbering.stated(self._stated_classes or len(names), None, Legend("", dict(enumerate(names)), {}))
        legend = read_legend(self._layout.folder)
        paths = [case.labels for split in self._layout.splits.values() for case in split]
        if self._stated_values is not None:
            numbering = Numbering.listed(self._stated_values, self.ignore_index, legend)
            if self._verify:
                numbering.warn_of_absent(paths)
        elif self._stated_classes is not None:
            numbering = Numbering.stated(self._stated_classes, self.ignore_index, legend)
        else:
            numbering = Numbering.counted(paths, self.ignore_index, legend).with_room_for(self._stated_names)
        numbering.announce(numbering.class_names(self._stated_names))
        return numbering

    def _cases(self, split: str, trains: bool) -> Cases:
        if not self.synthetic and split not in self._layout.splits:
            if self.root is None and split == "train":
                raise ValueError("data.val_root and data.test_root are only scored. To train, set data.root too.")
            keys = "data.root" + f" and data.{split}_root" * (split != "train")
            raise ValueError(f"{self._layout.folder} has no {split} split. Check {keys}.")
        reading = self._reading  # its checks come first, as they read only headers
        source: CaseFiles | SyntheticCases = (
            SyntheticCases(split, self.patch_size)
            if self.synthetic
            else CaseFiles(self._layout.splits[split], self._numbering)
        )
        return Cases(source, reading, self._transform, self._augment if trains else None)

    def _split(self, name: str) -> Cases:
        if name not in self._splits:
            cases = self._cases(name, trains=name == "train")
            if self.cache and not self.synthetic:
                cases.keep()
            elif self._verify and not self.synthetic:
                cases.verify()
            self._splits[name] = cases
        return self._splits[name]

    def _training_cases(self) -> DataLoader[_Example]:
        """Whole, and without augmentation."""
        return self._whole(self._cases("train", trains=False))

    def _whole(self, cases: Cases) -> DataLoader[_Example]:
        cases.with_spacing = getattr(getattr(self.trainer, "lightning_module", None), "hd95", False) is True
        return make_loader(self, cases, self.batch_size if self.synthetic else 1, trains=False)

    def _described(self) -> tuple[dict[str, Any], Transforms]:
        """What scores and prediction need to know: as plain data, and the transform."""
        classes = {"names": self.class_names, "label_values": self._numbering.label_values}
        return {"reading": self._reading._asdict(), "has_transform": bool(self._transform), **classes}, self._transform


def _path(value: str | Path | None) -> Path | None:
    return None if value is None else Path(str(value)).expanduser()


def _check_patches(patch_size: Sequence[int], flip_axes: Sequence[int], warp: float) -> None:
    if len(patch_size) not in (2, 3) or min(patch_size) < 1:
        raise ValueError(f"data.patch_size needs two or three sides of 1 or more, got {list(patch_size)}.")
    if not set(flip_axes) <= set(range(len(patch_size))):
        raise ValueError(f"data.flip_axes are numbered 0 to {len(patch_size) - 1}, got {list(flip_axes)}.")
    if not 0 <= warp <= 0.5:
        raise ValueError(f"data.warp must lie between 0 and 0.5, got {warp}.")


def _check_synthetic(of_files: dict[str, object], num_classes: int | None, spatial_dims: int) -> None:
    for key in (key for key, value in of_files.items() if value is not None):
        raise ValueError(f"data.{key} is for files, and these cases are synthetic. Set data.root to your own folder.")
    if num_classes is not None and num_classes < len(SYNTHETIC_NAMES[spatial_dims]):
        raise ValueError(
            f"Synthetic cases have {len(SYNTHETIC_NAMES[spatial_dims])} classes, not {num_classes}. "
            "Set data.root to your own folder, or leave data.num_classes out."
        )
