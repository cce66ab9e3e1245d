"""The data module: a user's folder, or synthetic cases."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pytorch_lightning as pl
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from deepsup.recipes._files import split_fifths
from deepsup.recipes._loading import make_loader
from deepsup.recipes.segmentation._folders import Case, CaseFiles, check_held_out, find_cases
from deepsup.recipes.segmentation._numbering import Numbering
from deepsup.recipes.segmentation._patches import RandomPatches
from deepsup.recipes.segmentation._synthetic import SYNTHETIC_CHANNELS, SYNTHETIC_CLASSES, SyntheticCases

_Example = tuple[Tensor, Tensor]


class SegmentationData(pl.LightningDataModule):
    """Batches ``(images (B, C, *S), labels (B, *S))``: random patches in training, else whole cases.

    Validation takes all of ``val_root``, or else every fifth case of ``root`` in sorted order. Testing uses the
    same cases, and ``tests_on_val`` says so; only synthetic cases have a test split of their own.

    Args:
        root: holds ``images/`` with ``labels/``, or ``imagesTr/`` with ``labelsTr/``; files pair up by
            name. ``None`` draws synthetic cases of about the patch's size.
        val_root: a second such folder, which leaves all of ``root`` for training. Alone, it can only be scored.
        patch_size: two sides for pictures, or three for NIfTI volumes.
        num_classes: background included. ``None`` reads every label file to count them.
        ignore_index: the label of pixels that nobody labelled.
        flip_axes: the spatial axes along which a training patch may be mirrored.
        warp: how far a training patch may be turned (in radians), zoomed and sheared; 0 for not at all.
        cache: read every case before training and keep it in memory.
        batch_size: for training. Cases from a folder differ in size, so they are scored one at a time.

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
    ) -> None:
        super().__init__()
        self.spatial_dims = len(patch_size)
        if self.spatial_dims not in (2, 3) or min(patch_size) < 1:
            raise ValueError(f"data.patch_size needs two or three sides of 1 or more, got {list(patch_size)}.")
        if not set(flip_axes) <= set(range(self.spatial_dims)):
            raise ValueError(f"data.flip_axes are numbered 0 to {self.spatial_dims - 1}, got {list(flip_axes)}.")
        if not 0 <= warp <= 0.5:
            raise ValueError(f"data.warp must lie between 0 and 0.5, got {warp}.")
        if num_classes is not None and num_classes < 2:
            raise ValueError(f"data.num_classes counts the background too, so it is 2 or more, not {num_classes}.")
        self.synthetic = root is None and val_root is None
        if self.synthetic and num_classes is not None and num_classes < SYNTHETIC_CLASSES[self.spatial_dims]:
            raise ValueError(
                f"Synthetic cases have {SYNTHETIC_CLASSES[self.spatial_dims]} classes, not {num_classes}. "
                "Set data.root to your own folder, or leave data.num_classes out."
            )
        self.root = None if root is None else Path(str(root)).expanduser()
        self.val_root = None if val_root is None else Path(str(val_root)).expanduser()
        self.tests_on_val = not self.synthetic
        self.patch_size, self.flip_axes, self.warp = tuple(patch_size), tuple(flip_axes), warp
        self.ignore_index, self.cache = ignore_index, cache
        self.batch_size, self.num_workers = batch_size, num_workers
        self._stated_classes = num_classes
        self._splits: dict[str, Dataset[_Example]] = {}

    @property
    def in_channels(self) -> int:
        """3 for pictures; for volumes, the length of their fourth axis, or 1."""
        return SYNTHETIC_CHANNELS[self.spatial_dims] if self.synthetic else self._cases["val"][0].shape[0]

    @property
    def num_classes(self) -> int:
        """As given, or else as the labels show; background included."""
        if self._stated_classes is not None:
            return self._stated_classes
        return SYNTHETIC_CLASSES[self.spatial_dims] if self.synthetic else self._numbering.num_classes

    def setup(self, stage: str | None = None) -> None:
        # A fault in the files shows now, and not at the first validation.
        for split in ("train", "val") if stage == "fit" else ("val",):
            self._split(split)

    def train_dataloader(self) -> DataLoader[_Example]:
        patches = RandomPatches(
            self._split("train"),
            self.patch_size,
            flip_axes=self.flip_axes,
            warp=self.warp,
            ignore_index=self.ignore_index,
        )
        return self._loader(patches, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[_Example]:
        return self._loader(self._split("val"), self.batch_size if self.synthetic else 1)

    def test_dataloader(self) -> DataLoader[_Example]:
        return self._loader(self._split("test"), self.batch_size) if self.synthetic else self.val_dataloader()

    @cached_property
    def _cases(self) -> dict[str, list[Case]]:
        train = [] if self.root is None else find_cases(self.root, self.spatial_dims, "data.root")
        if self.val_root is not None:
            val = find_cases(self.val_root, self.spatial_dims, "data.val_root")
            if train:
                check_held_out(train, val)
        elif len(train) < 5:
            raise ValueError(
                f"{self.root} has {len(train)} cases. Every fifth is for validation, so it needs at least 5, "
                "or a data.val_root."
            )
        else:
            train, val = split_fifths(train)
        return {"train": train, "val": val}

    @cached_property
    def _numbering(self) -> Numbering:
        if self._stated_classes is not None:
            return Numbering.stated(self._stated_classes, self.ignore_index)
        return Numbering.counted([case.labels for cases in self._cases.values() for case in cases], self.ignore_index)

    def _split(self, name: str) -> Dataset[_Example]:
        if self.synthetic:
            return SyntheticCases(name, self.patch_size)
        if name == "train" and self.root is None:
            raise ValueError("data.val_root is only scored. To train, set data.root too.")
        if name not in self._splits:
            self._splits[name] = CaseFiles(self._cases[name], self._numbering, self.cache)
        return self._splits[name]

    def _loader(self, data: Dataset[_Example], batch_size: int, shuffle: bool = False) -> DataLoader[_Example]:
        return make_loader(data, batch_size, self.num_workers, shuffle=shuffle)
