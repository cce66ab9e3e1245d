"""Which classes a data set has, from reading all its label files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from deepsup.recipes._data.files._folders import examples, read_each
from deepsup.recipes._data.files._masks import Colour, Mask, read_mask, unpacked
from deepsup.recipes.segmentation._labels._legend import Legend
from deepsup.recipes.segmentation._labels._numbering import Numbering

_MOST_MAPPED = 256  # values or colours; more come from smoothed edges, or number the objects
_MOST_THIN = 32  # grey values below this are class numbers, even of thin lines
_MOST_LINES = 12  # classes of thin lines on one background
_USUAL_VOIDS = (255, 65535)
_FEWEST_PIXELS = 10  # a value that no file has so many of is a slip of the brush


def count_classes(paths: Sequence[Path], ignore_index: int | None, legend: Legend) -> Numbering:
    """White is a class only if no file shows any other."""
    read = read_each(_distinct, paths, "to find the classes")
    masks = {path: mask for path, (mask, _) in zip(paths, read, strict=True)}
    reading = Numbering(
        (),
        ignore_index,
        {},
        are_colours=any(mask.is_colour for mask in masks.values()),
        white_is_one=all(mask.white is not None for mask in masks.values()),
        by_colour=all(mask.white is not None for mask in masks.values() if mask.colours),
    )
    if not (reading.by_colour or reading.are_colours):
        _check_palettes(masks)
    found: dict[int, Path] = {}
    most = Counter[int]()
    for path, (mask, counts) in zip(paths, read, strict=True):
        for value, count in zip(reading.stored(mask).tolist(), counts, strict=True):
            found.setdefault(value, path)
            most[value] = max(most[value], count)
    if not found.keys() - {0, ignore_index}:
        raise ValueError(f"The labels in {paths[0].parent} mark nothing but background. Check them.")
    if reading.are_colours:
        numbering = replace(reading, values=_colours(found, ignore_index, legend), names=legend.by_colour)
    else:
        numbering = replace(reading, values=_numbers(found, ignore_index, legend), names=_names(reading, masks, legend))
    _refuse_strays(numbering, most, found)
    return numbering


def _names(reading: Numbering, masks: dict[Path, Mask], legend: Legend) -> dict[int, str]:
    """A legend of colours names a label by the colour that it is shown in, if it knows them all."""
    if not legend.by_colour:
        return legend.by_value
    pairs = (zip(reading.stored(mask).tolist(), mask.as_colours().tolist(), strict=True) for mask in masks.values())
    shown = {value: colour for each in pairs for value, colour in each if value != reading.ignore_index}
    if not legend.by_colour.keys() >= set(shown.values()):
        return legend.by_value
    return legend.by_value | {value: legend.by_colour[colour] for value, colour in shown.items()}


def _refuse_strays(numbering: Numbering, most: Counter[int], found: dict[int, Path]) -> None:
    """Class numbers without gaps are meant, and so is what a legend names."""
    values = numbering.values
    strays = [value for value in values if 0 < most[value] < _FEWEST_PIXELS and value and value not in numbering.names]
    if strays and values != tuple(range(len(values))):
        shown = dict(zip(values, numbering.label_values, strict=True))
        counts = ", ".join(f"{shown[value]}: {most[value]:,}" for value in values)
        kept = str([shown[value] for value in values if value not in strays]).replace(" ", "")
        raise ValueError(
            f"{found[strays[0]]} holds {shown[strays[0]]}, which covers under {_FEWEST_PIXELS} pixels in every file. "
            f"The most pixels of each value in one file are {counts}. To ignore such strays, add "
            f"'data.label_values={kept}' data.ignore_index=255. If they are classes, list them there too."
        )


def _refuse_smoothed(path: Path, mask: Mask, values: Tensor) -> None:
    """Resizing leaves several values that form no areas, along most of the outlines between those that do."""
    if mask.values.ndim > 2 or len(values) < 5 or (not mask.colours and values[-1] < _MOST_THIN):
        return
    numbers = torch.bucketize(mask.values.contiguous(), values)
    here, below, beside = numbers[:-1, :-1], numbers[1:, :-1], numbers[:-1, 1:]
    is_flat = (here == below) & (here == beside)
    flat, every = (each.bincount(minlength=len(values)) for each in (here[is_flat], here.flatten()))
    is_thin, is_area = flat < 0.2 * every, flat > 0.5 * every
    is_blend = is_thin[here] | is_thin[below] | is_thin[beside]
    are_lines = is_area.sum() == 1 and is_thin.sum() > _MOST_LINES  # vessels or cracks, which form no areas themselves
    if is_thin.sum() > 2 and (are_lines or is_area.sum() > 1) and is_blend[~is_flat].float().mean() > 0.7:
        areas = [list(unpacked(value)) if mask.is_colour else value for value in values[is_area].tolist()]
        listed = f"'data.label_values={str(areas).replace(' ', '')}' data.ignore_index=255"
        other = "threshold them" if are_lines else f"list all classes and ignore the rest, as in {listed}"
        raise ValueError(
            f"{path} has {int(is_thin.sum())} values that lie only along outlines, as from resizing. Export the labels "
            f"without smoothing, or {other}."
        )


def _distinct(path: Path) -> tuple[Mask, list[int]]:
    """One pixel of each value, so that a whole data set's masks fit in memory, and how many there were."""
    values, counts = (mask := read_mask(path)).values.unique(return_counts=True)
    if mask.white is None:
        _refuse_smoothed(path, mask, values)
    white = None if mask.white is None else torch.isin(values, mask.values[mask.white].unique())
    return replace(mask, values=values, white=white), counts.tolist()


def _check_palettes(masks: dict[Path, Mask]) -> None:
    """Programs that build a palette for each image number its colours as they come."""
    first_seen: dict[Colour, tuple[set[int], Path]] = {}
    for path, mask in masks.items():
        for colour in mask.colours.values():
            indices = {index for index, other in mask.colours.items() if other == colour}
            known, first = first_seen.setdefault(colour, (indices, path))
            if not known & indices:
                raise ValueError(
                    f"The colour {colour} has the index {min(known)} in {first}, but {min(indices)} in {path}. "
                    "Indices are class numbers: save every mask with the same palette, or list the colours in "
                    "data.label_values."
                )


def _numbers(found: dict[int, Path], ignore_index: int | None, legend: Legend) -> tuple[int, ...]:
    """Labels without gaps are class numbers. Others are numbered as the legend lists them, or else in order."""
    labels = sorted({0, *found} - {ignore_index})
    if (values := _around(labels, ignore_index)) == tuple(range(len(values))):
        return values
    if legend.by_value.keys() >= set(labels):
        return _around([value for value in legend.by_value if value != ignore_index], ignore_index)
    # Beside class numbers, 255 is more often unlabelled than a class. Among grey levels that lie apart it is white.
    is_void = labels[-1] in _USUAL_VOIDS and any(label + 1 in labels for label in labels[:_MOST_MAPPED])
    if labels[0] < 0 or is_void or len(labels) > _MOST_MAPPED:
        odd = labels[0] if labels[0] < 0 else labels[-1]
        raise ValueError(
            f"{found[odd]} holds the label {odd}, beside {examples(label for label in labels if label != odd)} in the "
            f"data set. If {odd} marks unlabelled pixels, set data.ignore_index={odd}. Otherwise number the classes "
            "0, 1, 2, ... in every file, or list them in data.label_values."
        )
    return values


def _colours(found: dict[int, Path], ignore_index: int | None, legend: Legend) -> tuple[int, ...]:
    listed = legend.by_colour
    if strays := [colour for colour in found if colour not in listed] if listed else list(found)[_MOST_MAPPED:]:
        fault = f"which {legend.source} lacks" if listed else f"one of {len(found):,}"
        raise ValueError(
            f"{found[strays[0]]} holds the colour {unpacked(strays[0])}, {fault}. Export the labels without smoothing, "
            "or list the colours of the classes in data.label_values, and set data.ignore_index=255 for all others."
        )
    colours = tuple(listed or sorted(found))
    if ignore_index is not None:
        every = str([list(unpacked(colour)) for colour in colours]).replace(" ", "")
        raise ValueError(
            f"The labels are colours, so data.ignore_index={ignore_index} doesn't say which is void. List the others, "
            f"and all the rest is ignored: take it out of 'data.label_values={every}', and set data.ignore_index=255."
        )
    return colours


def _around(values: list[int], ignore_index: int | None) -> tuple[int, ...]:
    """The values with a gap at ``ignore_index``, so that no class gets that number."""
    if ignore_index is None or not 0 <= ignore_index < len(values):
        return tuple(values)
    return (*values[:ignore_index], ignore_index, *values[ignore_index:])
