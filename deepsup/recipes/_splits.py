"""Splits and folds, and what is checked of them before training."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from deepsup.recipes._files import tell, warn
from deepsup.recipes._pictures import read_header, read_image

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_READERS = 4  # threads, each of which may hold a whole volume
_MANY = 2000  # files, whose reading takes long enough to be announced


def split_fold(items: Sequence[_Item], fold: int = 4, folds: int = 5) -> tuple[list[_Item], list[_Item]]:
    """The items for training, and those for validation: by default every fifth, at index 4, 9 and so on."""
    return [item for index, item in enumerate(items) if index % folds != fold], list(items[fold::folds])


def read_each(read: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """On a few threads, as the decoders release the interpreter's lock. The first fault in order is raised."""
    if len(items) >= _MANY:
        tell(f"Reading {len(items):,} files, to find broken ones before training.")
    # The readers set filters for warnings, which threads would leave in disorder.
    with warnings.catch_warnings(), ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(read, items))


def verify_pictures(paths: Sequence[Path]) -> None:
    """For a recipe that takes red, green and blue: decode each picture, and name those that have further bands."""

    def bands_of(path: Path) -> int:
        read_image(path)
        return read_header(path).bands if path.suffix.lower().startswith(".tif") else 3

    if wide := [path for path, bands in zip(paths, read_each(bands_of, paths), strict=True) if bands > 3]:
        warn(f"Only the first three bands are read of {len(wide):,} pictures, such as {wide[0]}.")


def copies(first: Sequence[Path], second: Sequence[Path]) -> list[tuple[Path, Path]]:
    """The files of ``second`` that ``first`` has too, byte for byte and under any name, each after its twin."""
    sizes = [{path: path.stat().st_size for path in paths} for paths in (first, second)]
    shared = set(sizes[0].values()) & set(sizes[1].values())
    ours, theirs = ({path: _digest(path) for path, size in each.items() if size in shared} for each in sizes)
    twins = {digest: path for path, digest in ours.items()}
    return [(twins[digest], path) for path, digest in theirs.items() if digest in twins]


def say_what_was_found(root: Path, images: Mapping[str, Sequence[Path]]) -> None:
    """The size of each split that has images of its own, and the images that training shares with one."""
    counts = Counter({split: len(paths) for split, paths in images.items()})
    tell(f"Found in {root}: {', '.join(f'{count:,} for {split}' for split, count in (+counts).items())}.")
    for split in ("val", "test"):
        if found := copies(images.get("train", ()), images.get(split, ())):
            warn(
                f"Training has {len(found):,} of the images of the {split} split too, which flatters its scores: "
                f"{found[0][1]} is the same image as {found[0][0]}. Keep one of the two."
            )


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
