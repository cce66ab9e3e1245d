"""A user's cases, once their headers show that images and labels fit."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from deepsup.recipes._files import is_volume, warn
from deepsup.recipes._pairing import Pair
from deepsup.recipes._pictures import Header, read_header
from deepsup.recipes._splits import copies
from deepsup.recipes._volumes import check_same_grid, volume_shape


class _Extent(NamedTuple):
    channels: int
    size: tuple[int, ...]
    picture: Header | None = None

    @property
    def is_turned(self) -> bool:
        return self.picture is not None and self.picture.orientation != 1


def check_cases(cases: Sequence[Pair], in_channels: int | None) -> tuple[int, ...]:
    """Refuse files of a case that don't lie over each other. Returns the channels to read of each of its images."""
    first: tuple[int, ...] = ()
    turned_alone: list[Path] = []
    with_alpha: list[Path] = []
    for _, images, labels in cases:
        extents, mask = [_extent(image) for image in images], _extent(labels)
        channels = _channels(extents, in_channels)
        if channels != (first := first or channels):
            raise ValueError(
                f"{images[0]} has {sum(channels)} channels, but {cases[0].images[0]} has {sum(first)}. "
                "Give every case the same channels."
            )
        for image, extent in zip(images, extents, strict=True):
            if mask.size != extent.size:
                raise ValueError(
                    f"{labels} has the size {mask.size}, but {image} has {extent.size}"
                    f"{' once turned by its EXIF tag' if extent.is_turned else ''}. "
                    "Export the labels at the image's size and orientation."
                )
            if extent.picture is None:
                check_same_grid(image, labels)
            elif extent.picture.format == "TIFF" and extent.picture.has_alpha and in_channels is None:
                with_alpha.append(image)
        if extents[0].is_turned and not mask.is_turned:
            turned_alone.append(images[0])
    if in_channels not in (None, sum(first)):
        raise ValueError(f"data.in_channels is {in_channels}, but {cases[0].images[0]} has {sum(first)}. Leave it out.")
    if with_alpha:
        warn(
            f"The last band of {len(with_alpha):,} TIFFs, such as {with_alpha[0]}, is marked as alpha, and is not "
            "read. If it is data, count it in data.in_channels."
        )
    if turned_alone:
        warnings.warn(
            f"Images that an EXIF tag turns, while their masks have none: {len(turned_alone)}, first "
            f"{turned_alone[0]}. If the masks were drawn on the unturned pixels, remove the images' tags.",
            stacklevel=2,
        )
    return first


def check_held_out(train: Sequence[Pair], held_out: Sequence[Pair], key: str) -> None:
    """Refuse an image that is in both, by content: a copy may have another name, and two images the same."""
    for twin, image in copies([case.images[0] for case in train], [case.images[0] for case in held_out]):
        raise ValueError(
            f"{key} overlaps data.root: {image} is the same image as {twin}. "
            "Keep each case in one of them, or set data.root=null to score without training."
        )


def _channels(extents: list[_Extent], stated: int | None) -> tuple[int, ...]:
    """A grey picture counts as red, green and blue, unless it is one channel of a case."""
    if len(extents) > 1 or extents[0].picture is None:
        return tuple(extent.channels for extent in extents)
    return (stated or (3 if extents[0].channels == 1 else extents[0].channels),)


def _extent(path: Path) -> _Extent:
    if is_volume(path):
        channels, *size = volume_shape(path)
        return _Extent(channels, tuple(size))
    header = read_header(path)
    return _Extent(header.bands, header.size, header)
