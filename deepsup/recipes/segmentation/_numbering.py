"""How a data set's label files number its classes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from deepsup.recipes.segmentation._masks import Colour, Mask, read_mask
from deepsup.recipes.segmentation._volumes import VOLUME_SUFFIXES, read_label_volume


@dataclass(frozen=True)
class Numbering:
    """One way to read all of a data set's label files.

    Args:
        white_is_one: black and white masks mean 0 and 1.
        by_colour: so do black and white palette masks, whatever their indices.
    """

    num_classes: int
    ignore_index: int | None
    white_is_one: bool
    by_colour: bool

    @classmethod
    def stated(cls, num_classes: int, ignore_index: int | None) -> "Numbering":
        """Without a look at the files: with two classes, white can only be the second."""
        return cls(num_classes, ignore_index, white_is_one=num_classes == 2, by_colour=num_classes == 2)

    @classmethod
    def counted(cls, paths: Sequence[Path], ignore_index: int | None) -> "Numbering":
        """From reading every file. White is a class only if no file shows any other."""
        masks = {path: _distinct(_read(path)) for path in paths}
        white_is_one = all(mask.white is not None for mask in masks.values())
        by_colour = all(mask.white is not None for mask in masks.values() if mask.colours)
        if not by_colour:
            _check_palettes(masks)
        reading = cls(0, ignore_index, white_is_one, by_colour)
        first_seen: dict[int, Path] = {}
        for path, mask in masks.items():
            for label in reading._labels(mask).tolist():
                first_seen.setdefault(label, path)
        return cls(_count(first_seen, ignore_index), ignore_index, white_is_one, by_colour)

    def read(self, path: Path) -> Tensor:
        """``(*S,)`` int64, each a class or ``ignore_index``."""
        labels = self._labels(_read(path))
        strays = set(labels[(labels < 0) | (labels >= self.num_classes)].unique().tolist())
        if strays := strays - {self.ignore_index}:
            raise ValueError(
                f"{path} holds the label {min(strays)}, but the classes are 0 to "
                f"{self.num_classes - 1}. Raise data.num_classes, or set data.ignore_index={min(strays)}."
            )
        return labels

    def _labels(self, mask: Mask) -> Tensor:
        if mask.white is None or not (self.by_colour if mask.colours else self.white_is_one):
            return mask.values
        if self.ignore_index is None:
            return mask.white.long()
        return torch.where(mask.values == self.ignore_index, mask.values, mask.white.long())


def _read(path: Path) -> Mask:
    return Mask(read_label_volume(path)) if path.name.lower().endswith(VOLUME_SUFFIXES) else read_mask(path)


def _distinct(mask: Mask) -> Mask:
    """One pixel of each value, so that a whole data set's masks fit in memory."""
    values = mask.values.unique()
    white = None if mask.white is None else torch.isin(values, mask.values[mask.white].unique())
    return Mask(values, white, mask.colours)


def _check_palettes(masks: dict[Path, Mask]) -> None:
    """Programs that build a palette for each picture number its colours as they come."""
    first_seen: dict[Colour, tuple[set[int], Path]] = {}
    for path, mask in masks.items():
        for colour in mask.colours.values():
            indices = {index for index, other in mask.colours.items() if other == colour}
            known, first = first_seen.setdefault(colour, (indices, path))
            if not known & indices:
                raise ValueError(
                    f"The colour {colour} has the index {min(known)} in {first}, but {min(indices)} in {path}. "
                    "Indices are class numbers: save every mask with the same palette."
                )


def _count(first_seen: dict[int, Path], ignore_index: int | None) -> int:
    foreground = sorted(set(first_seen) - {0, ignore_index})
    if not foreground:
        folder = next(iter(first_seen.values())).parent
        raise ValueError(f"The labels in {folder} mark nothing but background. Check them.")
    numbering = (label for label in itertools.count(1) if label != ignore_index)
    for found, label in zip(foreground, numbering, strict=False):
        if found != label:
            raise ValueError(
                f"{first_seen[found]} holds the label {found}, but no file holds {label}. If {found} marks "
                f"unlabelled pixels, set data.ignore_index={found}. Otherwise number the classes "
                "0, 1, 2, ... in every file, or set data.num_classes."
            )
    return foreground[-1] + 1
