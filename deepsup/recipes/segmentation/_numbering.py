"""How the values in a data set's label files become class numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from deepsup.recipes._files import examples, tell, warn
from deepsup.recipes._masks import Colour, Mask, packed, read_mask, unpacked
from deepsup.recipes._splits import read_each
from deepsup.recipes.segmentation._legend import Legend

_MOST_MAPPED = 256  # values or colours; more come from smoothed edges, or number the objects
_MOST_THIN = 32  # grey values below this are class numbers, even of thin lines
_MOST_LINES = 12  # classes of thin lines on one background
_USUAL_VOIDS = (255, 65535)


@dataclass(frozen=True)
class Numbering:
    """One way to read all of a data set's label files.

    Args:
        values: What the files hold for each class: a number, or a colour as ``0xRRGGBB``.
        names: Those that are known, by such a value.
        white_is_one: Black and white masks mean 0 and 1.
        by_colour: So do black and white palette masks, whatever their indices.
        ignores_others: Whatever is not among ``values`` is ``ignore_index``, and no fault.
    """

    values: tuple[int, ...]
    ignore_index: int | None
    names: dict[int, str]
    are_colours: bool = False
    white_is_one: bool = False
    by_colour: bool = False
    ignores_others: bool = False

    @classmethod
    def stated(cls, num_classes: int, ignore_index: int | None, legend: Legend | None) -> "Numbering":
        """Without a look at the files: with two classes, white can only be the second."""
        names, is_binary = {} if legend is None else legend.by_value, num_classes == 2
        return cls(tuple(range(num_classes)), ignore_index, names, white_is_one=is_binary, by_colour=is_binary)

    @classmethod
    def listed(cls, label_values: Sequence[object], ignore_index: int | None, legend: Legend | None) -> "Numbering":
        """By ``data.label_values``."""
        numbers = [value for value in label_values if isinstance(value, int)]
        colours = [packed(value) for value in label_values if isinstance(value, Sequence) and _is_colour(value)]
        values = tuple(numbers or colours)
        if len(set(values)) != len(label_values) or len(values) < 2:
            raise ValueError(
                "data.label_values has a different entry for each of two or more classes: all whole numbers, or all "
                f"colours such as [255,0,0]. Got {list(label_values)}."
            )
        if ignore_index is not None and 0 <= ignore_index < len(values) and values[ignore_index] != ignore_index:
            raise ValueError(
                f"data.ignore_index={ignore_index} is the number that data.label_values gives to "
                f"{label_values[ignore_index]}. Set it to one that no class has, such as 255."
            )
        names = {} if legend is None else legend.by_colour if colours else legend.by_value
        return cls(values, ignore_index, names, are_colours=bool(colours), ignores_others=ignore_index is not None)

    @classmethod
    def counted(cls, paths: Sequence[Path], ignore_index: int | None, legend: Legend | None) -> "Numbering":
        """From reading every file. White is a class only if no file shows any other."""
        masks = dict(zip(paths, read_each(_distinct, paths), strict=True))
        reading = cls(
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
        for path, mask in masks.items():
            for value in reading._stored(mask).tolist():
                found.setdefault(value, path)
        if not found.keys() - {0, ignore_index}:
            raise ValueError(f"The labels in {paths[0].parent} mark nothing but background. Check them.")
        if reading.are_colours:
            names = {} if legend is None else legend.by_colour
            return replace(reading, values=_colours(found, ignore_index, legend), names=names)
        values = _numbers(found, ignore_index, legend)
        return replace(reading, values=values, names={} if legend is None else reading._names(masks, legend))

    def with_room_for(self, names: Sequence[str] | None) -> "Numbering":
        """Where each label is the number of a name, there is a class for each name, also one that no file holds."""
        if names is None or self.are_colours or not set(self.values) <= set(range(len(names))):
            return self
        return replace(self, values=tuple(range(len(names))))

    @property
    def label_values(self) -> list[int] | list[list[int]]:
        """As the config states them."""
        return [list(unpacked(value)) for value in self.values] if self.are_colours else list(self.values)

    def class_names(self, stated: Sequence[str] | None) -> list[str]:
        """A class without a name goes by what the files hold for it. Namesakes get their numbers too."""
        if stated is not None and len(stated) != len(self.values):
            raise ValueError(
                f"data.class_names has {len(stated)} names, but there are {len(self.values)} classes, background "
                f"included: {examples(self.label_values)}. Name each, or state them in data.label_values."
            )
        own = (self.names.get(v) or (f"#{v:06x}" if self.are_colours else str(v)) for v in self.values)
        counts = Counter(names := list(map(str, stated or own)))
        return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]

    def announce(self, names: Sequence[str]) -> None:
        def entry(number: int, name: str, value: object) -> str:
            stored = "white" if self.white_is_one and number == 1 else str(value)
            details = [name] * (name not in (stored, str(number))) + [f"stored as {stored}"] * (stored != str(number))
            return f"{number} ({', '.join(details)})" if details else str(number)

        classes = [entry(i, *each) for i, each in enumerate(zip(names, self.label_values, strict=True))]
        void = "All other labels are" if self.ignores_others else f"The label {self.ignore_index} is"
        tell(f"Classes: {', '.join(classes)}." + f" {void} ignored." * (self.ignore_index is not None))
        for value, name in self.names.items():
            if name == "ignore" and value in self.values and value != self.ignore_index:
                warn(f"The label {value} is named 'ignore', but is a class unless you set data.ignore_index={value}.")

    def warn_of_absent(self, paths: Sequence[Path]) -> None:
        found = set().union(*read_each(lambda path: self._stored(read_mask(path)).unique().tolist(), paths))
        if absent := [each for each, value in zip(self.label_values, self.values, strict=True) if value not in found]:
            held = examples(list(unpacked(value)) if self.are_colours else value for value in sorted(found))
            warn(f"data.label_values lists {examples(absent)}, which no label file holds. They hold {held}.")

    def read(self, path: Path) -> Tensor:
        """``(*S,)`` int64, each a class or ``ignore_index``."""
        mask = read_mask(path)
        if mask.is_colour and not self.are_colours:
            raise ValueError(
                f"{path} is in colour, where class numbers are expected. Leave data.num_classes out, or list the "
                "colours, as in 'data.label_values=[[0,0,0],[255,0,0]]'."
            )
        stored, count = self._stored(mask), len(self.values)
        if self.values == tuple(range(count)):
            labels, is_other = stored, (stored < 0) | (stored >= count)
        else:
            values, numbers = torch.tensor(self.values).sort()
            places = torch.bucketize(stored.contiguous(), values).clamp_max_(count - 1)
            labels, is_other = numbers[places], values[places] != stored
        if not self.ignores_others and (strays := set(stored[is_other].unique().tolist()) - {self.ignore_index}):
            raise ValueError(self._stray(path, min(strays)))
        return labels if self.ignore_index is None else labels.masked_fill(is_other, self.ignore_index)

    def _names(self, masks: dict[Path, Mask], legend: Legend) -> dict[int, str]:
        """A legend of colours names a label by the colour that it is shown in, if it knows them all."""
        pairs = (zip(self._stored(mask).tolist(), mask.as_colours().tolist(), strict=True) for mask in masks.values())
        shown = {value: colour for each in pairs for value, colour in each if value != self.ignore_index}
        if not legend.by_colour.keys() >= set(shown.values()):
            return legend.by_value
        return legend.by_value | {value: legend.by_colour[colour] for value, colour in shown.items()}

    def _stray(self, path: Path, value: int) -> str:
        if self.values == tuple(range(len(self.values))):
            return (
                f"{path} holds the label {value}, but the classes are 0 to {len(self.values) - 1}. "
                f"Raise data.num_classes, or set data.ignore_index={value}."
            )
        return (
            f"{path} holds {list(unpacked(value)) if self.are_colours else value}, which data.label_values lacks. "
            "If it is a class, list it. If not, set data.ignore_index=255 to ignore all that is not listed."
        )

    def _stored(self, mask: Mask) -> Tensor:
        if self.are_colours:
            return mask.as_colours()
        if mask.white is None or not (self.by_colour if mask.colours else self.white_is_one):
            return mask.values
        if self.ignore_index is None:
            return mask.white.long()
        return torch.where(mask.values == self.ignore_index, mask.values, mask.white.long())


def _is_colour(value: Sequence[object]) -> bool:
    return len(value) == 3 and all(isinstance(part, int) and 0 <= part <= 255 for part in value)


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


def _distinct(path: Path) -> Mask:
    """One pixel of each value, so that a whole data set's masks fit in memory."""
    values = (mask := read_mask(path)).values.unique()
    if mask.white is None:
        _refuse_smoothed(path, mask, values)
    white = None if mask.white is None else torch.isin(values, mask.values[mask.white].unique())
    return replace(mask, values=values, white=white)


def _check_palettes(masks: dict[Path, Mask]) -> None:
    """Programs that build a palette for each picture number its colours as they come."""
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


def _numbers(found: dict[int, Path], ignore_index: int | None, legend: Legend | None) -> tuple[int, ...]:
    """Labels without gaps are class numbers. Others are numbered as the legend lists them, or else in order."""
    labels = sorted({0, *found} - {ignore_index})
    if (values := _around(labels, ignore_index)) == tuple(range(len(values))):
        return values
    if legend is not None and legend.by_value.keys() >= set(labels):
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


def _colours(found: dict[int, Path], ignore_index: int | None, legend: Legend | None) -> tuple[int, ...]:
    listed = {} if legend is None else legend.by_colour
    if strays := [colour for colour in found if colour not in listed] if listed else list(found)[_MOST_MAPPED:]:
        fault = f"which {legend.source} lacks" if legend and listed else f"one of {len(found):,}"
        raise ValueError(
            f"{found[strays[0]]} holds the colour {unpacked(strays[0])}, {fault}. Export the labels without smoothing, "
            "or list the colours of the classes in data.label_values, and set data.ignore_index=255 for all others."
        )
    colours = tuple(listed or sorted(found))
    if ignore_index is not None and 0 <= ignore_index < len(colours):
        tell(f"data.ignore_index={ignore_index} means the colour {unpacked(colours[ignore_index])}.")
    return colours


def _around(values: list[int], ignore_index: int | None) -> tuple[int, ...]:
    """No class may get the number that is ignored."""
    if ignore_index is None or not 0 <= ignore_index < len(values):
        return tuple(values)
    return (*values[:ignore_index], ignore_index, *values[ignore_index:])
