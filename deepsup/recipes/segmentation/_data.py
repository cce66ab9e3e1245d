"""The data module: a user's folder, or synthetic cases."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pytorch_lightning as pl
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from deepsup.recipes._files import split_fifths
from deepsup.recipes.segmentation._folders import Case, CaseFiles, count_classes, find_cases
from deepsup.recipes.segmentation._patches import RandomPatches
from deepsup.recipes.segmentation._synthetic import SYNTHETIC_CHANNELS, SYNTHETIC_CLASSES, SyntheticCases

_Example = tuple[Tensor, Tensor]


class SegmentationData(pl.LightningDataModule):
    """Batches ``(images (B, C, *S), labels (B, *S))``: random patches in training, else whole cases.

    Every fifth case of a folder, in sorted order, is for validation, and testing uses the same ones.

    Args:
        root: holds ``images/`` with ``labels/``, or ``imagesTr/`` with ``labelsTr/``; files pair up by
            name. ``None`` draws synthetic cases of about the patch's size.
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
            raise ValueError(f"patch_size needs two or three sides of 1 or more, got {list(patch_size)}.")
        if not set(flip_axes) <= set(range(self.spatial_dims)):
            raise ValueError(f"flip_axes are numbered 0 to {self.spatial_dims - 1}, got {list(flip_axes)}.")
        if not 0 <= warp <= 0.5:
            raise ValueError(f"warp must lie between 0 and 0.5, got {warp}.")
        if num_classes is not None and num_classes < 2:
            raise ValueError(f"num_classes counts the background too, so it is 2 or more, not {num_classes}.")
        if root is None and num_classes is not None and num_classes < SYNTHETIC_CLASSES[self.spatial_dims]:
            raise ValueError(
                f"Synthetic cases have {SYNTHETIC_CLASSES[self.spatial_dims]} classes, not {num_classes}. "
                "Set data.root to your own folder, or leave num_classes out."
            )
        self.root = None if root is None else Path(str(root)).expanduser()
        self.synthetic = root is None
        self.patch_size, self.flip_axes, self.warp = tuple(patch_size), tuple(flip_axes), warp
        self.ignore_index, self.cache = ignore_index, cache
        self.batch_size, self.num_workers = batch_size, num_workers
        self._stated_classes = num_classes
        self._splits: dict[str, Dataset[_Example]] = {}

    @property
    def in_channels(self) -> int:
        """3 for pictures; for volumes, the length of their fourth axis, or 1."""
        return SYNTHETIC_CHANNELS[self.spatial_dims] if self.synthetic else self._cases[0].shape[0]

    @cached_property
    def num_classes(self) -> int:
        """As given, or else as the labels show; background included."""
        if self._stated_classes is not None:
            return self._stated_classes
        if self.synthetic:
            return SYNTHETIC_CLASSES[self.spatial_dims]
        return count_classes(self._cases, self.ignore_index)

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
    def _cases(self) -> list[Case]:
        assert self.root is not None
        cases = find_cases(self.root, self.spatial_dims)
        if len(cases) < 5:
            raise ValueError(
                f"{self.root} has {len(cases)} cases. Every fifth is for validation, so it needs at least 5."
            )
        return cases

    def _split(self, name: str) -> Dataset[_Example]:
        if self.synthetic:
            return SyntheticCases(name, self.patch_size)
        if name not in self._splits:
            train, val = split_fifths(self._cases)
            cases = train if name == "train" else val
            self._splits[name] = CaseFiles(cases, self.num_classes, self.ignore_index, self.cache)
        return self._splits[name]

    def _loader(self, data: Dataset[_Example], batch_size: int, shuffle: bool = False) -> DataLoader[_Example]:
        workers = self.num_workers
        return DataLoader(
            data, batch_size=batch_size, shuffle=shuffle, num_workers=workers, persistent_workers=workers > 0
        )
