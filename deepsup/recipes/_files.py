"""Users' folders: which files they hold, and a word on each that goes unused."""

import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytorch_lightning.utilities import rank_zero_only

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
VOLUME_SUFFIXES = (".nii.gz", ".nii")
SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}

# What lies beside the data, and is nobody's sample.
_SIDECARS = (".csv", ".db", ".h5", ".ini", ".json", ".md", ".pickle", ".tfw", ".txt", ".xml", ".yaml", ".yml")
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
    """Sorted by name, without hidden ones, such as the ``._photo.jpg`` that macOS leaves beside ``photo.jpg``."""
    return [folder / name for name in sorted(os.listdir(folder)) if _is_visible(name)]  # noqa: PTH208


def folders_in(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.is_dir()] if folder.is_dir() else []


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """At any depth, in sorted order. Links are followed, except in a circle."""
    if (real := folder.resolve()) not in above:
        for entry in entries(folder):
            yield from files_below(entry, (*above, real)) if entry.is_dir() else [entry]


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
    return folder, [f for f in files_below(folder) if pattern.fullmatch(composed(f.relative_to(folder).as_posix()))]


def of_kind(files: list[Path], suffixes: tuple[str, ...], place: Path, fix: str = "Check the path.") -> list[Path]:
    """Those of the files at ``place`` that end in one of ``suffixes``, in any case. Raises if none does."""
    if found := [file for file in files if file.name.lower().endswith(suffixes)]:
        return found
    held = f"It holds {examples(file.name for file in files)}" if files else "It is empty"
    raise FileNotFoundError(f"{place} has no file that ends in {', '.join(suffixes)}. {held}. {fix}")


def stem_of(path: Path, suffixes: Iterable[str] = VOLUME_SUFFIXES) -> str:
    """The file's name without the longest of ``suffixes`` that it ends in, such as ``.nii.gz``, or else its own."""
    suffix = max((suffix for suffix in suffixes if path.name.lower().endswith(suffix)), key=len, default=path.suffix)
    return path.name[: len(path.name) - len(suffix)]


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def composed(name: str) -> str:
    """macOS writes an accent apart from its letter, and other systems as one character."""
    return unicodedata.normalize("NFC", name)


def split_of(name: str) -> str | None:
    """The split that a folder or file of this name holds."""
    return next((split for split, names in SPLITS.items() if name.lower() in names), None)


def read_text(file: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows' Western encoding, with or without a byte-order mark."""
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read_json(file: Path) -> object:
    try:
        return json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise ValueError(f"{file} is not valid JSON ({error}). Mend it or export it again.") from None


def _is_visible(name: str) -> bool:
    return name[0] != "." and name != "__MACOSX"
