"""The one rule that pairs images with their labels.

A name is a file's path below its folder, without the extension. An image and its labels have the same name once an
ending that all images share, and one that all their labels share, are taken off.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

from deepsup.recipes._data.files._folders import (
    composed,
    examples,
    find_files,
    name_from,
    of_kind,
    say_left_out,
    stem_of,
)

_CHANNEL = re.compile(r"(.+)_(\d{4})")  # nnU-Net's files, one for each channel
_NUMBER = re.compile(r"(?<![^\W_])\d+(?![^\W_])")
_LABEL_WORD = re.compile(r"(masks?|labels?|seg|segmentation|gt|annotation|edges?)$", re.IGNORECASE)
_STATE = "Choose the files with patterns, as in data.images='images/*.jpg' data.labels='masks/*_gt.png'."

Kinds = tuple[tuple[str, ...], tuple[str, ...]]  # the extensions of images, and of labels
_Name = tuple[str, str]  # a folder, and a stem
_Named = dict[_Name, tuple[Path, ...]]
_Matches = dict[_Name, tuple[str, Path]]  # what is left of each image's name, and its labels


class Pair(NamedTuple):
    """Several images where each channel is a file. ``ending`` is what the labels' name has beyond the shared one."""

    name: str
    images: tuple[Path, ...]
    labels: Path
    ending: str = ""


class _Side(NamedTuple):
    folder: Path
    files: list[Path]

    def by_name(self) -> _Named:
        """A last folder that all share, as in ``patient/images``, is no part of a name."""
        named: _Named = {}
        folders = [name_from(self.folder, file).rpartition("/")[0] or "." for file in self.files]
        lasts = {folder.rpartition("/")[2] if "/" in folder else None for folder in set(folders)}
        is_shared = len(lasts) == 1 and None not in lasts
        for file, folder in zip(self.files, folders, strict=True):
            name = folder.rpartition("/")[0] if is_shared else folder, composed(stem_of(file))
            if name in named and ".gif" not in (file.suffix.lower(), named[name][0].suffix.lower()):
                raise ValueError(f"{named[name][0]} and {file} are both the case {name[1]}. Remove or rename one.")
            if name not in named or file.suffix.lower() != ".gif":  # beside another format, a GIF is a preview
                named[name] = (file,)
        return named


def pair_files(
    images: Path,
    labels: Path,
    kinds: Kinds,
    *,
    ending: str | None = None,
    is_partial: bool = False,
    is_shared: bool = False,
) -> list[Pair]:
    """The cases in sorted order. Each place is a folder or a pattern, and the two may be the same.

    Args:
        ending: That of the training split's labels. If any of these have it, they are the ones that count.
        is_partial: An image without labels is left out, and no fault.
        is_shared: The labels serve other images too, so the caller says which are unused.
    """
    (image_folder, all_images), (label_folder, all_labels) = find_files(images), find_files(labels)
    _check_kind(images, all_images, kinds[0])
    ours, theirs = _apart(of_kind(all_images, kinds[0], images), of_kind(all_labels, kinds[1], labels), image_folder)
    sides = _Side(image_folder, ours), _Side(label_folder, theirs)
    top = [_Side(folder, [file for file in files if "/" not in name_from(folder, file)]) for folder, files in sides]
    # Where the top level pairs by itself, sub-folders are as often backups as further cases.
    may_stop = images == image_folder and not is_partial and (top[0].files, top[1].files) != (ours, theirs)
    pairs = _at_the_top(top[0], top[1], sides[0]) if may_stop else []
    below = {*ours, *theirs}.difference(top[0].files, top[1].files) if pairs else set()
    pairs = pairs or _pairs(*sides, is_partial, ending)

    say_left_out(below, f"the top level has cases of its own. To take sub-folders too, set data.images='{images}/**'.")
    if sum(len(pair.images) for pair in pairs) < len(ours):
        say_left_out(set(ours) - {file for pair in pairs for file in pair.images} - below, "they have no labels.")
    if len(pairs) < len(theirs):
        unused = set(theirs) - {pair.labels for pair in pairs} - below
        _refuse_second_masks(pairs, unused)
        say_left_out(() if is_shared else unused, "they have no image.")
    if len(ours) < len(all_images) or len(theirs) < len(all_labels):
        say_left_out({*all_images, *all_labels} - {*ours, *theirs}, "they are of another kind.")
    return pairs


def can_pair(images: Path, labels: Path, kinds: Kinds) -> bool:
    """Whether the folder ``labels`` has a file for each image."""
    try:
        ours, theirs = (find_files(place) for place in (images, labels))
        sides = (
            _Side(folder, of_kind(files, kind, folder))
            for (folder, files), kind in zip((ours, theirs), kinds, strict=True)
        )
        return bool(_pairs(next(sides), next(sides), False))
    except (OSError, ValueError):
        return False


def _refuse_second_masks(pairs: list[Pair], unused: set[Path]) -> None:
    """``a_mask_1.png`` beside ``a_mask.png`` holds a second lesion, which would be taught as background."""
    firsts = {(pair.labels.parent, stem_of(pair.labels)): pair.labels for pair in pairs if pair.ending}
    for file in sorted(unused):
        if first := firsts.get((file.parent, _unnumbered(file))):
            raise ValueError(
                f"{file} is a second mask beside {first.name}, and a case has one. Merge the two into one file. To "
                f"leave such masks out, choose both images and labels. {_STATE}"
            )


def _unnumbered(file: Path) -> str:
    return re.sub(r"[-_ ]\d+$", "", stem_of(file))


def by_case(files: Iterable[Path]) -> dict[Path, tuple[Path, ...]]:
    """``c_0000.nii.gz`` and ``c_0001.nii.gz`` under the path ``c``. Empty unless all files are numbered so."""
    cases: dict[Path, list[Path]] = defaultdict(list)
    for file in sorted(files):
        found = _CHANNEL.fullmatch(stem_of(file))
        if found is None or int(found[2]) != len(channels := cases[file.with_name(found[1])]):
            return {}
        channels.append(file)
    return {case: tuple(channels) for case, channels in cases.items()}


def channel_files(first: Path, count: int, is_numbered: bool) -> list[Path]:
    """The files of the case whose first channel is ``first``."""
    stem = stem_of(first)
    if count < 2 and not (is_numbered and stem.endswith("_0000")):
        return [first]
    *files, further = (first.with_name(f"{stem[:-4]}{n:04}{first.name[len(stem) :]}") for n in range(count + 1))
    if not stem.endswith("_0000") or not all(file.is_file() for file in files) or further.exists():
        raise FileNotFoundError(
            f"{first} is not the first of exactly {count} files, one for each channel, as the network was trained on. "
            f"Name them case_0000 to case_{count - 1:04}, and give the first."
        )
    return files


def _check_kind(place: Path, files: list[Path], suffixes: tuple[str, ...]) -> None:
    names, wants_volumes = [file.name.lower() for file in files], ".nii" in suffixes
    other = (".png", ".jpg", ".tif") if wants_volumes else (".nii", ".nii.gz")
    if not any(name.endswith(suffixes) for name in names) and any(name.endswith(other) for name in names):
        dims = 2 if wants_volumes else 3
        raise FileNotFoundError(
            f"{place} holds only {dims}D files. Use experiment=unet{dims}d, or give data.patch_size {dims} sides."
        )


def _apart(images: list[Path], labels: list[Path], folder: Path) -> tuple[list[Path], list[Path]]:
    """Where the two lie in one folder, which are which."""
    ours, theirs = set(images), set(labels)
    if ours.isdisjoint(theirs):
        return images, labels
    if ours - theirs:  # the labels were chosen among them
        return [file for file in images if file not in theirs], labels
    if theirs - ours:  # or the images were
        return images, [file for file in labels if file not in ours]
    stems = {(file.parent, stem_of(file)) for file in images}
    has_jpegs = any(file.suffix.lower() in (".jpg", ".jpeg") for file in images)
    for is_label in (
        lambda file: _LABEL_WORD.search(first if (file.parent, first := _unnumbered(file)) in stems else stem_of(file)),
        lambda file: any((file.parent, start) in stems for start, end in _cuts(stem_of(file)) if end),
        lambda file: has_jpegs and file.suffix.lower() not in (".jpg", ".jpeg"),
    ):
        if (found := set(filter(is_label, labels))) and ours - found:
            return [file for file in images if file not in found], [file for file in labels if file in found]
    names = examples(file.name for file in images)
    raise ValueError(f"There is no folder of labels for {folder}, and no name in it shows labels: {names}. {_STATE}")


def _at_the_top(images: _Side, labels: _Side, all_images: _Side) -> list[Pair]:
    ours, theirs = images.by_name(), labels.by_name()
    if ours.keys() <= theirs.keys():
        return [Pair(name[1], ours[name], theirs[name][0]) for name in ours]
    with suppress(FileNotFoundError):
        return _pairs(images, labels, False) if theirs and len(images.files) < len(all_images.files) else []
    return []


def _pairs(images: _Side, labels: _Side, is_partial: bool, ending: str | None = None) -> list[Pair]:
    theirs = labels.by_name()
    best: list[Pair] = []
    lone = images.files
    for ours, are_channels in _readings(images):
        if not ending and not are_channels and ours.keys() <= theirs.keys():  # the usual case, which needs no search
            return [Pair(name[1], ours[name], theirs[name][0]) for name in ours]
        for found, matches in _matches(ours, theirs, ending, keep_numbers=are_channels or len(ours) == 1):
            pairs = [Pair(_shared_name(name, core), ours[name], file, found) for name, (core, file) in matches.items()]
            if len(pairs) == len(ours):
                return pairs
            if len(pairs) > len(best):
                best, lone = pairs, [files[0] for name, files in ours.items() if name not in matches]
    if best and is_partial:
        return best
    seen = f"{best[0].images[0].name} goes with {best[0].labels.name}" if best else f"it has {examples(labels.files)}"
    raise FileNotFoundError(
        f"{lone[0]} has no labels in {labels.folder}{f', nor have {len(lone) - 1:,} more' * (len(lone) > 1)}, where "
        f"{seen}. Add the labels, or remove the image. {_STATE}"
    )


def _readings(images: _Side) -> Iterator[tuple[_Named, bool]]:
    """Each file as an image, and where they are numbered as nnU-Net's, each as a channel."""
    yield images.by_name(), False
    if cases := by_case(images.files):
        below = {case.relative_to(images.folder): files for case, files in cases.items()}
        yield {(composed(case.parent.as_posix()), composed(case.name)): files for case, files in below.items()}, True


def _matches(
    images: _Named, labels: _Named, ending: str | None, *, keep_numbers: bool
) -> Iterator[tuple[str, _Matches]]:
    """For each way to shorten the images' names, the mildest first: the labels' ending, and what matches.

    Args:
        keep_numbers: A number is no part of an ending, where too few names are left to show that all share it.
    """

    def cuts(stem: str) -> Iterator[tuple[str, str]]:
        return (cut for cut in _cuts(stem) if not (keep_numbers and _NUMBER.search(cut[1])))

    stems = [stem for _, stem in images]
    shared = os.path.commonprefix([stem[::-1] for stem in stems])[::-1]  # noqa: RUF071  # names, not paths
    starts = dict.fromkeys([(0, 0), (_shared_start(stems), _shared_start([stem for _, stem in labels]))])
    may_cross = {folder for folder, _ in images}.isdisjoint(folder for folder, _ in labels)
    for (ours, theirs), in_folders in product(starts, (True, False)[: 1 + may_cross]):
        endings = _by_ending(labels, cuts, theirs, in_folders)
        for _, cut in cuts(shared):
            cores = {name: (name[0] * in_folders, name[1][ours : len(name[1]) - len(cut)]) for name in images}
            if len(set(cores.values()) - {("", ""), (".", "")}) == len(cores):
                yield _best_ending(cores, endings, images, ending)


def _by_ending(
    labels: _Named, cuts: Callable[[str], Iterator[tuple[str, str]]], start: int, in_folders: bool
) -> dict[_Name, dict[str, Path]]:
    """For each name that an image could have, the labels that continue it. A name in two folders is nobody's."""
    endings: dict[_Name, dict[str, Path]] = defaultdict(dict)
    twice = set()
    for (folder, stem), (file,) in labels.items():
        for core, ending in cuts(stem[start:]):
            if endings[folder * in_folders, core].setdefault(ending, file) != file:
                twice.add((core, ending))
    for core, ending in twice:
        del endings["", core][ending]
    return endings


def _best_ending(
    cores: dict[_Name, _Name], endings: dict[_Name, dict[str, Path]], images: _Named, known: str | None
) -> tuple[str, _Matches]:
    groups: dict[str, _Matches] = defaultdict(dict)
    for name, core in cores.items():
        for ending, file in endings.get(core, {}).items():
            groups[ending][name] = core[1], file
    if known in groups:
        return known, groups[known]
    whole = [ending for ending, group in groups.items() if len(group) == len(cores)]
    if len(whole) > 1 and "" not in whole:
        name = next(iter(cores))
        found = examples(groups[ending][name][1] for ending in whole)
        raise ValueError(f"Several files could be the labels of {images[name][0]}: {found}. {_STATE}")
    best = "" if "" in whole else max(groups, key=lambda ending: len(groups[ending]), default="")
    return best, groups[best]


def _cuts(stem: str) -> Iterator[tuple[str, str]]:
    """Each start and ending of a name, the empty ending first. No cut falls inside a word or a number."""
    for at in range(len(stem), -1, -1):
        before, after = stem[at - 1 : at], stem[at : at + 1]
        if not (before.isdigit() and after.isdigit()) and not (before.isalpha() and after.islower()):
            yield stem[:at], stem[at:]


def _shared_start(stems: Sequence[str]) -> int:
    """The length of a word and its separator, as in ``volume-7``, that all names start with."""
    found = re.match(r"[^\W\d_]+[-_ .]", os.path.commonprefix(stems))  # noqa: RUF071
    return found.end() if found else 0


def _shared_name(name: _Name, core: str) -> str:
    return f"{name[0]}/{core.strip('-_ .')}"
