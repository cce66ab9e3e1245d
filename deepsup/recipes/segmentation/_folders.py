"""A user's folder of images or volumes, each paired with its labels."""

import hashlib
import unicodedata
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from deepsup.recipes._files import IMAGE_SUFFIXES, list_files, read_image, size_and_turn, stem_of
from deepsup.recipes.segmentation._numbering import Numbering
from deepsup.recipes.segmentation._volumes import VOLUME_SUFFIXES, check_same_grid, read_volume, volume_shape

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

    def __init__(self, cases: list[Case], numbering: Numbering, cache: bool) -> None:
        self.cases, self.numbering = cases, numbering
        # A spawned worker would hold a file descriptor open for each tensor; arrays are simply copied.
        self._kept = [[part.numpy() for part in self._read(case)] for case in cases] if cache else None

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if self._kept is None:
            return self._read(self.cases[index])
        image, labels = self._kept[index]
        return torch.from_numpy(image), torch.from_numpy(labels)

    def _read(self, case: Case) -> tuple[Tensor, Tensor]:
        return (read_volume if _is_volume(case.image) else read_image)(case.image), self.numbering.read(case.labels)


def find_cases(root: Path, spatial_dims: int, key: str) -> list[Case]:
    """The cases under ``root``, the setting ``key``, in sorted order, once their headers show that they fit."""
    image_folder, label_folder = _folders(root, key)
    suffixes = _SUFFIXES[spatial_dims]
    _check_dimensions(image_folder, spatial_dims)
    images, labels = _by_stem(image_folder, suffixes), _by_stem(label_folder, suffixes)
    cases: list[Case] = []
    turned_alone: list[Path] = []
    for stem, image in images.items():
        if stem not in labels:
            raise FileNotFoundError(
                f"{image} has no labels: {label_folder} holds no file named {stem} with one of the endings "
                f"{', '.join(suffixes)}. Add that file, or remove the image."
            )
        label_file = labels.pop(stem)
        (shape, turned), (label_shape, labels_turned) = _header(image), _header(label_file)
        if label_shape[1:] != shape[1:]:
            raise ValueError(
                f"{label_file} has the size {label_shape[1:]}, but {image} has {shape[1:]}"
                f"{' once turned by its EXIF tag' if turned else ''}. "
                "Export the labels at the image's size and orientation."
            )
        cases.append(Case(image, label_file, shape))
        _check_channels(cases[-1], cases[0])
        if spatial_dims == 3:
            check_same_grid(image, label_file)
        if turned and not labels_turned:
            turned_alone.append(image)
    if labels:
        unused = next(iter(labels.values()))
        warnings.warn(f"Label files without an image are unused: {len(labels)}, first {unused}.", stacklevel=2)
    if turned_alone:
        warnings.warn(
            f"Images that an EXIF tag turns, while their masks have none: {len(turned_alone)}, first "
            f"{turned_alone[0]}. If the masks were drawn on the unturned pixels, remove the images' tags.",
            stacklevel=2,
        )
    return cases


def check_held_out(train: list[Case], val: list[Case]) -> None:
    """Refuse an image that is in both, by content: a copy may have another name, and two images the same."""
    _check_channels(val[0], train[0])
    sizes = {case.image.stat().st_size for case in train} & {case.image.stat().st_size for case in val}

    def by_content(cases: list[Case]) -> dict[bytes, Path]:
        images = (case.image for case in cases if case.image.stat().st_size in sizes)
        return {hashlib.sha256(image.read_bytes()).digest(): image for image in images}

    trained_on = by_content(train)
    for content, image in by_content(val).items():
        if content in trained_on:
            raise ValueError(
                f"data.val_root overlaps data.root: {image} is the same image as {trained_on[content]}. "
                "Keep each case in one of them, or set data.root=null to score without training."
            )


def _check_channels(case: Case, first: Case) -> None:
    if case.shape[0] != first.shape[0]:
        raise ValueError(
            f"{case.image} has {case.shape[0]} channels, but {first.image} has {first.shape[0]}. "
            "Give every case the same channels."
        )


def _folders(root: Path, key: str) -> tuple[Path, Path]:
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}. Check {key}.")
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    for images, labels in _LAYOUTS:
        if images.lower() in folders:
            return folders[images.lower()], folders.get(labels.lower(), root / labels)
    raise FileNotFoundError(
        f"{root} holds neither images/ with labels/ nor imagesTr/ with labelsTr/. "
        f"Set {key} to the folder that holds the two."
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
        # macOS spells an accent in a file's name as two characters, and other systems as one.
        stem = unicodedata.normalize("NFC", stem_of(path, suffixes))
        if files.setdefault(stem, path) != path:
            raise ValueError(f"{files[stem]} and {path} are both the case {stem}. Remove or rename one.")
    return files


def _is_volume(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def _header(path: Path) -> tuple[tuple[int, ...], bool]:
    """The shape ``(C, *S)``, and whether an EXIF tag turns the picture."""
    if _is_volume(path):
        return volume_shape(path), False
    size, turned = size_and_turn(path)
    return (3, *size), turned
