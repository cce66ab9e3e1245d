"""Users' folders: which files they hold, and a word on each that goes unused."""

import logging
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from pytorch_lightning.utilities import rank_zero_only

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
VOLUME_SUFFIXES = (".nii.gz", ".nii")
SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}

# What lies beside the data, and is nobody's sample.
_SIDECARS = (".csv", ".db", ".h5", ".ini", ".json", ".md", ".pickle", ".tfw", ".txt", ".xml", ".yaml", ".yml")
_READERS = 4  # threads, each of which may hold a whole volume
_MANY = 2000  # files, whose reading takes long enough to be announced
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_log = logging.getLogger("deepsup.recipes")


@rank_zero_only
def tell(text: str) -> None:
    _log.info(text)


@rank_zero_only
def warn(text: str) -> None:
    _log.warning(text)


def say_left_out(files: Iterable[Path], why: str) -> None:
    if left := sorted(file for file in files if not file.name.lower().endswith(_SIDECARS)):
        warn(f"Leaving out {len(left):,} file{'s' * (len(left) > 1)} ({examples(left)}): {why}")


def examples(items: Iterable[object]) -> str:
    names = list(map(str, items))
    return ", ".join(names[:3]) + ", …" * (len(names) > 3)


def entries(folder: Path) -> list[Path]:
    return [folder / name for name in names_in(folder)]


def names_in(folder: Path | str) -> list[str]:
    """The sorted names in a folder, without hidden ones, such as macOS's ``._photo.jpg`` beside ``photo.jpg``."""
    return [name for name in sorted(os.listdir(folder)) if _is_visible(name)]  # noqa: PTH208


def folders_in(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.is_dir()] if folder.is_dir() else []


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files at any depth, in sorted order. Links are followed, except in a circle."""
    if (real := folder.resolve()) not in above:
        with os.scandir(folder) as found:
            kinds = sorted((entry.name, entry.is_dir()) for entry in found if _is_visible(entry.name))
        for name, is_folder in kinds:
            yield from files_below(folder / name, (*above, real)) if is_folder else [folder / name]


def find_files(place: Path) -> tuple[Path, list[Path]]:
    """The folder of a pattern such as ``masks/**/*_gt.png`` and its matches, or a folder and all files below it."""
    fixed = next((i for i, part in enumerate(place.parts) if "*" in part), None)
    folder = place if fixed is None or place.is_dir() else Path(*place.parts[:fixed])
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. Check the path.")
    if folder == place:
        return folder, list(files_below(folder))
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*"}
    pieces = re.split(r"(\*\*/|\*\*|\*)", composed(place.relative_to(folder).as_posix()))
    pattern = re.compile("".join(wildcards.get(piece) or re.escape(piece) for piece in pieces), re.IGNORECASE)
    return folder, [file for file in files_below(folder) if pattern.fullmatch(name_from(folder, file))]


def name_from(root: Path, file: Path) -> str:
    """The file's path from ``root``, the same on any system."""
    path, start = str(file), f"{root}{os.sep}"
    inside = path[len(start) :] if path.startswith(start) else os.path.relpath(path, root)  # relpath is slow
    return composed(inside.replace(os.sep, "/"))


def of_kind(files: list[Path], suffixes: tuple[str, ...], place: Path, fix: str = "Check the path.") -> list[Path]:
    """Those of the files at ``place`` that end in one of ``suffixes``, in any case. Raises if none does."""
    if found := [file for file in files if file.name.lower().endswith(suffixes)]:
        return found
    held = f"It holds {examples(file.name for file in files)}" if files else "It is empty"
    raise FileNotFoundError(f"{place} has no file that ends in {', '.join(suffixes)}. {held}. {fix}")


def stem_of(path: Path, suffixes: tuple[str, ...] = VOLUME_SUFFIXES) -> str:
    """The file's name without the longest of ``suffixes`` that it ends in, such as ``.nii.gz``, or else its own."""
    name = path.name
    if not name.lower().endswith(suffixes):
        return name.rpartition(".")[0] or name
    return name[: -max(len(suffix) for suffix in suffixes if name.lower().endswith(suffix))]


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def composed(name: str) -> str:
    """macOS writes an accent apart from its letter, and other systems as one character."""
    return unicodedata.normalize("NFC", name)


def plain_name(name: object) -> str:
    """A class's or a keypoint's, in one Unicode spelling and with single spaces."""
    return " ".join(composed(str(name)).replace("\u200b", "").split())


def folded(name: str) -> str:
    """Windows ignores case."""
    return composed(name).casefold()


def parts_of(name: str) -> list[str]:
    """The parts of a path that any system has written."""
    return [part for part in name.strip().replace("\\", "/").split("/") if part not in ("", ".")]


def read_each(read: Callable[[_Item], _Result], items: Sequence[_Item], purpose: str) -> list[_Result]:
    """Read on a few threads, as the decoders release the interpreter's lock. The first error in order is raised."""
    if len(items) >= _MANY:
        tell(f"Reading {len(items):,} files, {purpose}.")
    # The readers set filters for warnings, which threads would leave in disorder.
    with warnings.catch_warnings(), ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(read, items))


def split_of(name: str) -> str | None:
    """The split that a folder or file of this name holds."""
    return next((split for split, names in SPLITS.items() if name.lower() in names), None)


def _is_visible(name: str) -> bool:
    return name[0] != "." and name != "__MACOSX"
