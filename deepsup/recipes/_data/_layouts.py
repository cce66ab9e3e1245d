"""Where a data set keeps its images, its labels and its splits."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from deepsup.recipes._data._case import Case
from deepsup.recipes._data._pairing import Kinds, Pair, can_pair, pair_files
from deepsup.recipes._data._split_names import by_folder_names, split_in
from deepsup.recipes._data.files._folders import (
    entries,
    examples,
    files_below,
    find_files,
    folders_in,
    name_from,
    of_kind,
    say_left_out,
    split_of,
    stem_of,
    tell,
    warn,
)

_FIRST_CHOICES = (("images", "labels"), ("imagestr", "labelstr"), ("images", "groundtruth"))
_IMAGES = ("images", "image", "imgs", "img", "imagestr", "jpegimages", "leftimg8bit")
_LOOSE = ("label", "mask", "ann", "gt")  # no layout has these, and DRIVE's mask/ is its field of view
_LABELS = ("labels", "masks", "annotations", "edges", "segmentationclass", "gtfine", *_LOOSE)
_LOOKED_AT = 1000  # files of a folder that is not read, to see whether it holds any data
_STATE = "Set data.images and data.labels to the two folders."


class _Places(NamedTuple):
    images: Path
    labels: Path


def folder_of(root: Path) -> Path:
    """An archive often unpacks into a folder of its own, as ``VOCdevkit/VOC2012`` does."""
    inner = folders_in(root)
    if len(inner) != 1 or len(entries(root)) > 1 or inner[0].name.lower() in _IMAGES + _LABELS:
        return root
    return folder_of(inner[0])


def read_layout(
    root: Path,
    kinds: Kinds,
    images: str | None = None,
    labels: str | None = None,
    *,
    with_test: bool = True,
    other_roots: Iterable[Path] = (),
    advice: str = "",
) -> list[Case]:
    """``images`` and ``labels`` are folders or patterns from ``root``, in place of those that are known by name.

    Args:
        with_test: Take nnU-Net's ``imagesTs`` and ``labelsTs``, if there are both.
        other_roots: Folders that are read too, and so are not left out.
        advice: What to do about a folder that is.
    """
    places = _places_by_split(root, kinds, images, labels, with_test)
    used = [*other_roots, *(_base(place) for each in places.values() for place in each)]
    known = {path for folder in used for path in (folder.absolute(), folder.resolve())}
    if labels is None and (first := next(iter(places.values()))).labels.name.lower() in _LOOSE:
        _refuse_other_labels(first, kinds, known)
    if (test := places.get("test")) is not None and len(places) > 1 and not _has_labels(test):
        say_left_out(find_files(places.pop("test").images)[1], "the test split has no labels.")
    cases = [
        Case(
            name_from(root, pair.images[0]),
            pair.images,
            pair.labels,
            split if len(places) > 1 else None,
            alias=pair.name,
        )
        for split, pairs in _paired(places, kinds).items()
        for pair in pairs
    ]
    if unread := [folder.relative_to(root) for folder in _unread(root, known, kinds)]:
        names = ", ".join(map(str, unread[:12])) + ", …" * (len(unread) > 12)
        warn(f"Leaving out these folders of {root}: {names}. {advice}".strip())
    return by_folder_names(cases) if len(places) == 1 else cases


def _places_by_split(
    root: Path, kinds: Kinds, images: str | None, labels: str | None, with_test: bool
) -> dict[str, _Places]:
    """Training's come first."""
    inside, by_split = {folder.name.lower(): folder for folder in folders_in(root)}, _split_folders(root)
    is_here = any(name in inside for name in _IMAGES) if images is None else _base(root / images).is_dir()
    if "train" in by_split and not is_here and (labels is None or not _base(root / labels).is_dir()):
        first = _places(by_split["train"], images, labels)
        name = first.labels.name if labels is None and first.labels.parent == by_split["train"] else None
        return {"train": first} | {
            split: _places(folder, images, name if name and (folder / name).is_dir() else labels)
            for split, folder in by_split.items()
        }
    tests = {"test": _Places(inside["imagests"], inside["labelsts"])} if {"imagests", "labelsts"} <= {*inside} else {}
    if tests and images is None and labels is None and with_test:
        return ({"train": _places(root, None, None)} if "imagestr" in inside else {}) | tests
    found = _places(root, images, labels)
    places = {"train": found} if _is_vocs(found) else _by_split(found, kinds)
    return dict(sorted(places.items(), key=lambda item: item[0] != "train"))


def _paired(places: dict[str, _Places], kinds: Kinds) -> dict[str, list[Pair]]:
    """Each split's images with their labels, by one rule, which is found on the first split."""
    pattern, splits = _cityscapes_pattern(next(iter(places.values())).labels), dict[str, list[Pair]]()
    shared, *others = (each.labels for each in places.values())
    is_shared, ending = set(others) == {shared}, None
    for split, (images, labels) in places.items():
        options = {"is_partial": _is_vocs(places[split]), "is_shared": is_shared}
        splits[split] = pairs = pair_files(images, labels / pattern, kinds, ending=ending, **options)
        ending = pairs[0].ending if ending is None else ending
        tell(f"Paired {len(pairs):,} cases, such as {' + '.join(map(str, pairs[0].images))} with {pairs[0].labels}.")
    if is_shared:
        used = {pair.labels for pairs in splits.values() for pair in pairs}
        say_left_out(set(of_kind(find_files(shared / pattern)[1], kinds[1], shared)) - used, "they have no image.")
    return splits


def _is_vocs(places: _Places) -> bool:
    """Whether this is Pascal VOC, most of whose images have no labels, and whose splits are lists."""
    return places.labels.name.lower() == "segmentationclass"


def _refuse_other_labels(places: _Places, kinds: Kinds, known: set[Path]) -> None:
    siblings = (folder for folder in folders_in(places.labels.parent) if folder.absolute() not in known)
    if others := [folder.name for folder in siblings if can_pair(places.images, folder, kinds)]:
        raise ValueError(
            f"In {places.labels.parent}, both {places.labels.name}/ and {examples(f'{name}/' for name in others)} have "
            f"a file for each image. Say which holds the labels, as in data.labels={others[0]}."
        )


def _unread(folder: Path, known: set[Path], kinds: Kinds) -> Iterator[Path]:
    """The folders with images or labels that lie beside those that were read. nnU-Net's test set has its own word."""
    for inner in folders_in(folder) if not known & {folder.absolute(), folder.resolve()} else ():
        if any(each.is_relative_to(path) for each in known for path in (inner.absolute(), inner.resolve())):
            yield from _unread(inner, known, kinds)
        elif inner.name.lower() not in ("imagests", "labelsts"):
            with suppress(OSError):  # such as a volume's lost+found
                files = islice(files_below(inner), _LOOKED_AT)
                yield from [inner] * any(file.name.lower().endswith(kinds[0] + kinds[1]) for file in files)


def _places(root: Path, images: str | None, labels: str | None) -> _Places:
    inside = {folder.name.lower(): folder for folder in folders_in(root)}
    if images is None and labels is None:
        for names in _FIRST_CHOICES:
            if inside.keys() >= set(names):
                return _Places(*(inside[name] for name in names))

    def choose(stated: str | None, names: tuple[str, ...]) -> Path | None:
        if stated is not None:
            return root / Path(stated).expanduser()
        found = [inside[name] for name in names if name in inside]
        found = [each for each in found if each.name.lower() in ("segmentationclass", "gtfine")] or found
        if len(found) > 1:
            raise ValueError(f"{root} has several folders that could be meant: {examples(found)}. {_STATE}")
        return next(iter(found), None)

    ours, theirs = choose(images, _IMAGES), choose(labels, (*_LABELS, "labelstr"))
    if ours is None and theirs is not None and labels is None:
        raise FileNotFoundError(f"{root} has {theirs.name}/, but no folder of images beside it. {_STATE}")
    ours = ours or root
    return _Places(ours, theirs or _base(ours))


def _base(place: Path) -> Path:
    """A pattern's folder."""
    return next(each for each in (place, *place.parents) if "*" not in str(each) or each.is_dir())


def _split_folders(folder: Path) -> dict[str, Path]:
    return {split: each for each in folders_in(folder) if (split := split_of(each.name))}


def _by_split(places: _Places, kinds: Kinds) -> dict[str, _Places]:
    """The places of each split, by the folders ``train/``, ``val/`` and ``test/``, unless images lie beside those."""
    (ours, theirs), folder = (_split_folders(_base(place)) for place in places), _base(places.images)
    has_own = folder.is_dir() and any(entry.name.lower().endswith(kinds[0]) for entry in entries(folder))
    parts = places.images.relative_to(folder).parts  # a pattern such as */images/*.png spans the splits by itself
    has_more = any(  # such as val2017/ beside train/
        split != "test" or _is_labelled(each, _base(places.labels))
        for each in folders_in(folder)
        if (split := split_in(each.name)) not in (None, *ours)
    )
    if has_own or has_more or not ours.keys() - {"test"} or (len(parts) > 1 and parts[0] != "**"):
        return {"train": places}

    def within(place: Path, inner: Path) -> Path:
        return inner / place.relative_to(_base(place))

    return {
        split: _Places(within(places.images, inner), within(places.labels, theirs[split]))
        if split in theirs
        else _Places(within(places.images, inner), _base(places.labels) / inner.name if theirs else places.labels)
        for split, inner in ours.items()
    }


def _is_labelled(folder: Path, labels: Path) -> bool:
    """Whether the images have labels: a folder of that name, or a file named like the first, give or take a suffix."""
    if (labels / folder.name).is_dir():
        return True
    first = next((stem_of(file) for file in files_below(folder)), None)
    if first is None or _split_folders(labels) or not labels.is_dir():
        return False
    return any(stem.startswith(first) or first.startswith(stem) for stem in map(stem_of, files_below(labels)))


def _has_labels(test: _Places) -> bool:
    """Cityscapes' test labels mark only what is to be ignored."""
    folder = _base(test.labels)
    if not folder.is_dir() or folder.parent.name.lower() == "gtfine":
        return False
    if test.labels != _base(test.images):
        return bool(find_files(test.labels)[1])
    stems = [stem_of(file) for file in files_below(folder)]  # side by side, some name starts another
    return any(later.startswith(stem) for stem, later in zip(sorted(stems), sorted(stems)[1:], strict=False))


def _cityscapes_pattern(labels: Path) -> str:
    """The pattern of Cityscapes' label maps: of the benchmark's classes, if they were made. Empty for other data."""
    is_its = labels.is_dir() and any("_gtFine_" in file.name for file in islice(files_below(labels), _LOOKED_AT))
    for ending in ("_labelTrainIds.png", "_labelIds.png") if is_its else ():
        if any(file.name.endswith(f"_gtFine{ending}") for file in files_below(labels)):
            return f"**/*{ending}"
    return ""
