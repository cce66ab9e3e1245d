"""Where a data set keeps its images, its labels and its splits."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from deepsup.recipes._files import (
    composed,
    entries,
    examples,
    files_below,
    find_files,
    folders_in,
    of_kind,
    read_text,
    say_left_out,
    split_of,
    stem_of,
    tell,
    warn,
)
from deepsup.recipes._pairing import Kinds, Pair, pair_files, say_unused
from deepsup.recipes._split_names import by_folder_names, list_of_each_split, split_in

_FIRST_CHOICES = (("images", "labels"), ("imagestr", "labelstr"), ("images", "groundtruth"))
_IMAGES = ("images", "image", "imgs", "img", "imagestr", "jpegimages", "leftimg8bit")
_LABELS = ("labels", "label", "masks", "mask", "annotations", "ann", "gt", "edges", "segmentationclass", "gtfine")
_LOOKED_AT = 1000  # files of a folder that is not read, to see whether it holds any data
_STATE = "Set data.images and data.labels to the two folders."


class Layout(NamedTuple):
    """The folder that holds the data set, and its cases by split. One without splits has all under "train"."""

    folder: Path
    splits: dict[str, list[Pair]]


class _Places(NamedTuple):
    images: Path
    labels: Path


def read_layout(
    root: Path,
    kinds: Kinds,
    images: str | None = None,
    labels: str | None = None,
    *,
    for_test: bool = False,
    other_roots: Iterable[Path] = (),
    advice: str = "",
) -> Layout:
    """``images`` and ``labels`` are folders or patterns from ``root``, in place of those that are known by name.

    Args:
        for_test: Take nnU-Net's ``imagesTs`` and ``labelsTs``, if there are both.
        other_roots: Folders that are read too, and so are not left out.
        advice: What to do about a folder that is.
    """
    if images is None and labels is None:
        root = _unwrapped(root)
    splits, read = _read(root, kinds, images, labels, for_test)
    if splits.keys() == {"train"}:
        splits = by_folder_names(splits["train"], root)
    used = [*other_roots, *(_base(place) for each in read for place in each)]
    known = {path for folder in used for path in (folder.absolute(), folder.resolve())}
    if unread := [folder.relative_to(root) for folder in _unread(root, known, kinds)]:
        names = ", ".join(map(str, unread[:12])) + ", …" * (len(unread) > 12)
        warn(f"Leaving out these folders of {root}: {names}. {advice}".strip())
    return Layout(root, splits)


def _read(
    root: Path, kinds: Kinds, images: str | None, labels: str | None, for_test: bool
) -> tuple[dict[str, list[Pair]], list[_Places]]:
    inside = {folder.name.lower(): folder for folder in folders_in(root)}
    if for_test and images is None and labels is None and {"imagests", "labelsts"} <= inside.keys():
        found = _Places(inside["imagests"], inside["labelsts"])
        return {"test": _paired(found, kinds)}, [found]
    by_split = _split_folders(root)
    is_here = any(name in inside for name in _IMAGES) if images is None else _base(root / images).is_dir()
    if "train" in by_split and not is_here and (labels is None or not _base(root / labels).is_dir()):
        places = {split: _places(folder, images, labels) for split, folder in by_split.items()}
    else:
        found = _places(root, images, labels)
        if found.labels.name.lower() == "segmentationclass":
            return _by_lists(root, _paired(found, kinds, is_partial=True)), [found]
        places = _by_split(found, kinds)
        if "labelsts" in inside and not for_test:
            tell(f"{inside['labelsts']} is scored only as data.test_root={root}.")

    read = list(places.values())
    if (test := places.get("test")) is not None and not _has_labels(test):
        say_left_out(find_files(places.pop("test").images)[1], "the test split has no labels.")
    narrowed = {split: _narrowed(each) for split, each in places.items()}
    shared, *others = (each.labels for each in narrowed.values())
    is_shared = set(others) == {shared}
    splits = {split: _paired(each, kinds, is_shared=is_shared) for split, each in narrowed.items()}
    if is_shared:
        used = {pair.labels for pairs in splits.values() for pair in pairs}
        say_unused(set(of_kind(find_files(shared)[1], kinds[1], shared)) - used)
    return splits, read


def _unread(folder: Path, known: set[Path], kinds: Kinds) -> Iterator[Path]:
    """The folders with images or labels that lie beside those that were read. nnU-Net's test set has its own word."""
    for inner in folders_in(folder) if not known & {folder.absolute(), folder.resolve()} else ():
        if any(each.is_relative_to(path) for each in known for path in (inner.absolute(), inner.resolve())):
            yield from _unread(inner, known, kinds)
        elif inner.name.lower() not in ("imagests", "labelsts"):
            with suppress(OSError):  # such as a volume's lost+found
                files = islice(files_below(inner), _LOOKED_AT)
                yield from [inner] * any(file.name.lower().endswith(kinds[0] + kinds[1]) for file in files)


def _paired(places: _Places, kinds: Kinds, *, is_partial: bool = False, is_shared: bool = False) -> list[Pair]:
    pairs = pair_files(*places, kinds, is_partial=is_partial, is_shared=is_shared)
    tell(f"Paired {len(pairs):,} cases, such as {' + '.join(map(str, pairs[0].images))} with {pairs[0].labels}.")
    return pairs


def _unwrapped(root: Path) -> Path:
    """An archive often unpacks into a folder of its own, as ``VOCdevkit/VOC2012`` does."""
    inner = folders_in(root)
    if len(inner) != 1 or len(entries(root)) > 1 or inner[0].name.lower() in _IMAGES + _LABELS:
        return root
    return _unwrapped(inner[0])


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
    """By the folders ``train/``, ``val/`` and ``test/``, unless there are images beside those."""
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
    """By a folder of its name among the labels, or else by its first image's name, give or take a suffix."""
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


def _narrowed(places: _Places) -> _Places:
    """Cityscapes has several maps of an image. Those of the benchmark's classes come first, if they were made."""
    for ending in ("_labelTrainIds.png", "_labelIds.png") if places.labels.is_dir() else ():
        if any(file.name.endswith(f"_gtFine{ending}") for file in files_below(places.labels)):
            return places._replace(labels=places.labels / f"**/*{ending}")
    return places


def _by_lists(root: Path, pairs: list[Pair]) -> dict[str, list[Pair]]:
    """VOC's lists of names. Without one for training, that takes all cases which are not held out."""
    lists = list_of_each_split(sorted(root.glob("ImageSets/Segmentation/*.txt")))
    folder = Path(*Path(pairs[0].labels).parts[: len(root.parts) + 1])
    by_name = {composed(pair.labels.with_suffix("").relative_to(folder).as_posix()): pair for pair in pairs}
    splits: dict[str, list[Pair]] = {}
    for split, file in lists.items():
        names = dict.fromkeys(composed(line.strip()) for line in read_text(file).splitlines() if line.strip())
        missing = [name for name in names if name not in by_name]
        if split == "test" and len(missing) == len(names):
            continue
        if missing or not names:
            fault = f"names {examples(missing)}, without an image and labels in {root}" if missing else "is empty"
            raise FileNotFoundError(f"{file} {fault}. Give it one case's name on each line.")
        splits[split] = [pair for name, pair in by_name.items() if name in names]
    listed = {pair for each in splits.values() for pair in each}
    if (unlisted := [pair for pair in pairs if pair not in listed]) and "train" not in splits:
        return {"train": unlisted} | splits
    say_left_out((pair.images[0] for pair in unlisted), f"no list in {root / 'ImageSets/Segmentation'} names them.")
    return splits
