"""Whether the files of a case fit each other, by their headers."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from deepsup.recipes._data._case import Case
from deepsup.recipes._data.files._folders import is_volume, warn
from deepsup.recipes._data.files._images import Header, read_header
from deepsup.recipes._data.files._volumes import check_same_grid, volume_shape


class _Extent(NamedTuple):
    channels: int
    size: tuple[int, ...]
    header: Header | None = None

    @property
    def is_turned(self) -> bool:
        return self.header is not None and self.header.orientation != 1


def channels_of(case: Case, in_channels: int | None) -> tuple[int, ...]:
    """How many to read of each of its images."""
    extents = [_extent(image) for image in case.images]
    if in_channels not in (None, sum(channels := _channels(extents, in_channels))):
        raise ValueError(f"data.in_channels is {in_channels}, but {case.images[0]} has {sum(channels)}. Leave it out.")
    if in_channels is None and (header := extents[0].header) and header.format == "TIFF" and header.has_alpha:
        warn(
            f"The last band of {case.images[0]} is marked as alpha, and such bands are not read. If it is data, count "
            "it in data.in_channels."
        )
    return channels


def check_case(case: Case, channels: Sequence[int], in_channels: int | None) -> None:
    """Refuse files that don't lie over each other, or that have other ``channels``."""
    extents, mask = [_extent(image) for image in case.images], _extent(case.labels)
    if (own := _channels(extents, in_channels)) != tuple(channels):
        raise ValueError(
            f"{case.images[0]} has {sum(own)} channels, but the first case has {sum(channels)}. "
            "Give every case the same channels."
        )
    for image, extent in zip(case.images, extents, strict=True):
        if mask.size != extent.size:
            raise ValueError(
                f"{case.labels} has the size {mask.size}, but {image} has {extent.size}"
                f"{' once turned by its EXIF tag' if extent.is_turned else ''}. "
                "Export the labels at the image's size and orientation."
            )
        if extent.header is None:
            check_same_grid(image, case.labels)


def _channels(extents: list[_Extent], stated: int | None) -> tuple[int, ...]:
    """A grey image counts as red, green and blue, unless it is one channel of a case."""
    if len(extents) > 1 or extents[0].header is None:
        return tuple(extent.channels for extent in extents)
    return (stated or (3 if extents[0].channels == 1 else extents[0].channels),)


def _extent(path: Path) -> _Extent:
    if is_volume(path):
        channels, *size = volume_shape(path)
        return _Extent(channels, tuple(size))
    header = read_header(path)
    return _Extent(header.bands, header.size, header)
