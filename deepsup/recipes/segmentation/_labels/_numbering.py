"""How the values in a data set's label files become class numbers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deepsup.recipes._data.files._folders import examples, tell
from deepsup.recipes._data.files._masks import Mask, packed, read_mask, unpacked
from deepsup.recipes.segmentation._labels._legend import Legend


@dataclass(frozen=True)
class Numbering:
    """One way to read all of a data set's label files.

    Args:
        values: What the files hold for each class: a number, or a colour as ``0xRRGGBB``.
        names: Those that are known, by such a value.
        merged: Further values, each with the number of its class.
        white_is_one: Black and white masks mean 0 and 1.
        by_colour: So do black and white palette masks, whatever their indices.
        ignores_others: Whatever is not among ``values`` is ``ignore_index``, and no fault.
    """

    values: tuple[int, ...]
    ignore_index: int | None
    names: dict[int, str]
    merged: dict[int, int] = field(default_factory=dict)
    are_colours: bool = False
    white_is_one: bool = False
    by_colour: bool = False
    ignores_others: bool = False

    @classmethod
    def stated(cls, num_classes: int, ignore_index: int | None, legend: Legend) -> "Numbering":
        """The numbering for ``data.num_classes``, without reading a file. Of two classes, white is the second."""
        is_two = num_classes == 2
        return cls(tuple(range(num_classes)), ignore_index, legend.by_value, white_is_one=is_two, by_colour=is_two)

    @classmethod
    def listed(cls, label_values: Sequence[Any], ignore_index: int | None, legend: Legend) -> "Numbering":
        """The numbering for ``data.label_values``: stored values, or ``{"name": …, "values": […]}``."""
        items = [item if isinstance(item, Mapping) else {"values": [item]} for item in label_values]
        classes: list[Any] = [each if isinstance(each := item.get("values"), Sequence) else [each] for item in items]
        stored = [value for each in classes for value in each]
        are_colours = all(map(_is_colour, stored))
        is_valid = all(item.keys() <= {"name", "values"} for item in items) and all(classes) and len(classes) > 1
        if not (is_valid and (are_colours or all(isinstance(value, int) for value in stored))):
            raise ValueError(
                "data.label_values has an entry for each of two or more classes: all whole numbers, or all colours "
                f"such as [255,0,0], or several of them as {{name:vehicle,values:[26,27]}}. Got {list(label_values)}."
            )
        classes = [list(map(packed, each)) if are_colours else each for each in classes]
        numbers = {value: number for number, each in enumerate(classes) for value in each}
        if len(numbers) < len(stored):
            raise ValueError(f"data.label_values has a value twice: {list(label_values)}. Give each to one class.")
        values = tuple(each[0] for each in classes)
        if ignore_index is not None and 0 <= ignore_index < len(values) and values[ignore_index] != ignore_index:
            raise ValueError(
                f"data.ignore_index={ignore_index} is the number that data.label_values gives to "
                f"{label_values[ignore_index]}. Set it to one that no class has, such as 255."
            )
        names = {value: str(item["name"]) for value, item in zip(values, items, strict=True) if "name" in item}
        names = (legend.by_colour if are_colours else legend.by_value) | names
        merged = {value: number for value, number in numbers.items() if value != values[number]}
        return cls(values, ignore_index, names, merged, are_colours, ignores_others=ignore_index is not None)

    @classmethod
    def as_trained(cls, label_values: Sequence[Any], names: Sequence[str], ignore_index: int | None) -> "Numbering":
        """The numbering of a checkpoint of format 1, which kept each class's stored value and name."""
        listed = cls.listed(label_values, None, Legend())
        known, is_two = dict(zip(listed.values, names, strict=False)), listed.values == (0, 1)
        return replace(listed, ignore_index=ignore_index, names=known, white_is_one=is_two, by_colour=is_two)

    def with_room_for(self, names: Sequence[str] | None) -> "Numbering":
        """Where each label is the number of a name, there is a class for each name, also one that no file holds."""
        if names is None or self.are_colours or not set(self.values) <= set(range(len(names))):
            return self
        return replace(self, values=tuple(range(len(names))))

    @property
    def label_values(self) -> list[int] | list[list[int]]:
        """The stored values, as a config states them."""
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

    def read(self, path: Path) -> Tensor:
        """``(*S,)`` int64, each a class or ``ignore_index``."""
        mask = read_mask(path)
        if mask.is_colour and not self.are_colours:
            raise ValueError(
                f"{path} is in colour, where class numbers are expected. Leave data.num_classes out, or list the "
                "colours, as in 'data.label_values=[[0,0,0],[255,0,0]]'."
            )
        stored, count = self.stored(mask), len(self.values)
        if self.values == tuple(range(count)) and not self.merged:
            labels, is_other = stored, (stored < 0) | (stored >= count)
        else:
            pairs = sorted([*zip(self.values, range(count), strict=True), *self.merged.items()])
            values, numbers = torch.tensor(pairs).T.contiguous()
            places = torch.bucketize(stored.contiguous(), values).clamp_max_(len(pairs) - 1)
            labels, is_other = numbers[places], values[places] != stored
        if not self.ignores_others and (strays := set(stored[is_other].unique().tolist()) - {self.ignore_index}):
            raise ValueError(self._stray(path, min(strays)))
        return labels if self.ignore_index is None else labels.masked_fill(is_other, self.ignore_index)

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

    def stored(self, mask: Mask) -> Tensor:
        """What the file holds, in the terms of ``values``."""
        if self.are_colours:
            return mask.as_colours()
        if mask.white is None or not (self.by_colour if mask.colours else self.white_is_one):
            return mask.values
        if self.ignore_index is None:
            return mask.white.long()
        return torch.where(mask.values == self.ignore_index, mask.values, mask.white.long())


def _is_colour(value: object) -> bool:
    return isinstance(value, Sequence) and len(value) == 3 and all(part in range(256) for part in value)
