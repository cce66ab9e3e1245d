"""A user's folder of images or volumes, each paired with its labels."""

import itertools
import unicodedata
import warnings
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from torch.utils.data import Dataset

from deepsup.recipes._files import IMAGE_SUFFIXES, image_size, list_files, read_image
from deepsup.recipes.segmentation._masks import read_mask
from deepsup.recipes.segmentation._volumes import (
    VOLUME_SUFFIXES,
    read_label_volume,
    read_volume,
    volume_shape,
)

_LAYOUTS = (("images", "labels"), ("imagesTr", "labelsTr"))
_SUFFIXES = {2: IMAGE_SUFFIXES, 3: VOLUME_SUFFIXES}


@dataclass(frozen=True)
class Case:
    """The two files of one example, and the image's shape ``(C, *S)``."""

    image: Path
    labels: Path
    shape: tuple[int, ...]


class CaseFiles(Dataset[tuple[Tensor, Tensor]]):
    """Whole cases, the image ``(C, *S)`` and its labels ``(*S,)``. With ``cache``, all are read at once."""

    def __init__(self, cases: list[Case], num_classes: int, ignore_index: int | None, cache: bool) -> None:
        self.cases, self.num_classes, self.ignore_index = cases, num_classes, ignore_index
        self._kept = [self._read(case) for case in cases] if cache else None

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._kept[index] if self._kept else self._read(self.cases[index])

    def _read(self, case: Case) -> tuple[Tensor, Tensor]:
        labels = _read_labels(case.labels, white_is_one=self.num_classes == 2 and self.ignore_index != 255)
        strays = set(labels[(labels < 0) | (labels >= self.num_classes)].unique().tolist())
        if strays := strays - {self.ignore_index}:
            raise ValueError(
                f"{case.labels} holds the label {min(strays)}, but the classes are 0 to "
                f"{self.num_classes - 1}. Raise data.num_classes, or set data.ignore_index={min(strays)}."
            )
        return (read_volume if _is_volume(case.image) else read_image)(case.image), labels


def find_cases(root: Path, spatial_dims: int) -> list[Case]:
    """The cases under ``root`` in sorted order, once their headers show that they fit together."""
    image_folder, label_folder = _folders(root)
    suffixes = _SUFFIXES[spatial_dims]
    _check_dimensions(image_folder, spatial_dims)
    images, labels = _by_stem(image_folder, suffixes), _by_stem(label_folder, suffixes)
    cases: list[Case] = []
    for stem, image in images.items():
        if stem not in labels:
            raise FileNotFoundError(
                f"{image} has no labels: {label_folder} holds no file named {stem} with one of the endings "
                f"{', '.join(suffixes)}. Add that file, or remove the image."
            )
        case = Case(image, labels.pop(stem), _shape(image))
        if (size := _shape(case.labels)[1:]) != case.shape[1:]:
            raise ValueError(
                f"{case.labels} has the size {size}, but {image} has {case.shape[1:]}. "
                "Export the labels at the image's size and orientation."
            )
        if cases and case.shape[0] != cases[0].shape[0]:
            raise ValueError(
                f"{image} has {case.shape[0]} channels, but {cases[0].image} has {cases[0].shape[0]}. "
                "Give every case the same channels."
            )
        cases.append(case)
    if labels:
        unused = next(iter(labels.values()))
        warnings.warn(f"Label files without an image are unused: {len(labels)}, first {unused}.", stacklevel=2)
    return cases


def count_classes(cases: list[Case], ignore_index: int | None) -> int:
    """The number of classes, background included, from reading every label file."""
    first_seen: dict[int, Path] = {}
    for case in cases:
        for label in _read_labels(case.labels, white_is_one=ignore_index != 255).unique().tolist():
            first_seen.setdefault(label, case.labels)
    foreground = sorted(set(first_seen) - {0, ignore_index})
    if not foreground:
        raise ValueError(f"The labels in {cases[0].labels.parent} mark nothing but background. Check them.")
    numbering = (label for label in itertools.count(1) if label != ignore_index)
    for found, label in zip(foreground, numbering, strict=False):
        if found != label:
            raise ValueError(
                f"{first_seen[found]} holds the label {found}, but no file holds {label}. If {found} marks "
                f"unlabelled pixels, set data.ignore_index={found}. Otherwise number the classes "
                "0, 1, 2, ..., or set data.num_classes."
            )
    return foreground[-1] + 1


def _folders(root: Path) -> tuple[Path, Path]:
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}. Check data.root.")
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    for images, labels in _LAYOUTS:
        if images.lower() in folders:
            return folders[images.lower()], folders.get(labels.lower(), root / labels)
    raise FileNotFoundError(
        f"{root} holds neither images/ with labels/ nor imagesTr/ with labelsTr/. "
        "Set data.root to the folder that holds the two."
    )


def _check_dimensions(folder: Path, spatial_dims: int) -> None:
    names = [path.name.lower() for path in folder.iterdir()]
    found = [dims for dims, suffixes in _SUFFIXES.items() if any(name.endswith(suffixes) for name in names)]
    if found and spatial_dims not in found:
        raise FileNotFoundError(
            f"{folder} holds only {found[0]}D files, but data.patch_size has {spatial_dims} sides. "
            f"Use experiment=unet{found[0]}d, or give it {found[0]} sides."
        )


def _by_stem(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in list_files(folder, suffixes):
        suffix = next(suffix for suffix in suffixes if path.name.lower().endswith(suffix))
        # macOS spells an accent in a file's name as two characters, and other systems as one.
        stem = unicodedata.normalize("NFC", path.name[: -len(suffix)])
        if files.setdefault(stem, path) != path:
            raise ValueError(f"{files[stem]} and {path} are both the case {stem}. Remove or rename one.")
    return files


def _is_volume(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def _shape(path: Path) -> tuple[int, ...]:
    return volume_shape(path) if _is_volume(path) else (3, *image_size(path))


def _read_labels(path: Path, *, white_is_one: bool) -> Tensor:
    return read_label_volume(path) if _is_volume(path) else read_mask(path, white_is_one=white_is_one)
