"""What a data set says of its classes: in ``dataset.json``, in CVAT's ``labelmap.txt``, or by being Cityscapes."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from deepsup.recipes._data.files._folders import plain_name, warn
from deepsup.recipes._data.files._masks import packed
from deepsup.recipes._data.files._text import read_json, read_text

# The benchmark's classes, by their values in *_labelIds.png (Cordts et al. 2016).
_CITYSCAPES = {
    **{7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light"},
    **{20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car"},
    **{27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"},
}
# CVAT's lines are "name:red,green,blue:parts:actions".
_LINE = re.compile(r"(.+?)\s*:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(:.*)?")


@dataclass(frozen=True)
class Legend:
    """Names by label value, and by colour as ``0xRRGGBB``, each in the order of the classes.

    Args:
        ignore_index: The label of pixels that nobody labelled.
        is_complete: These are the classes, and all other values are void.
    """

    source: str = ""
    by_value: dict[int, str] = field(default_factory=dict)
    by_colour: dict[int, str] = field(default_factory=dict)
    ignore_index: int | None = None
    is_complete: bool = False


def read_legend(folder: Path, labels: Path) -> Legend:
    """The legend of the data set in ``folder``, of which ``labels`` is a label file. It may be empty."""
    if labels.name.endswith("_gtFine_labelIds.png"):
        return Legend("Cityscapes", _CITYSCAPES, ignore_index=255, is_complete=True)
    if labels.name.endswith("_gtFine_labelTrainIds.png"):
        return Legend("Cityscapes", dict(enumerate(_CITYSCAPES.values())), ignore_index=255)
    if (file := folder / "dataset.json").is_file():
        return _from_dataset(file)
    try:
        return _from_labelmap(file) if (file := folder / "labelmap.txt").is_file() else Legend()
    except ValueError as error:  # other tools write files of that name, and it has only names
        warn(f"{error} Its class names are not used; data.class_names can state them.")
        return Legend()


def _from_dataset(file: Path) -> Legend:
    content = read_json(file)
    labels = content.get("labels") if isinstance(content, dict) else None
    if not isinstance(labels, dict):
        return Legend()
    # The Decathlon writes "1": "liver", and nnU-Net "liver": 1, or "organs": [1, 2] for a region of several classes.
    if all(key.strip().isdecimal() and isinstance(name, str) for key, name in labels.items()):
        pairs = [(value, name) for value, name in labels.items()]
    else:
        pairs = [(v[0] if isinstance(v, list) and len(v) == 1 else v, name) for name, v in labels.items()]
    pairs = [(value, name) for value, name in pairs if re.fullmatch(r"\s*\d+(\.0*)?\s*", str(value))]
    names = {int(float(value)): plain_name(name) for value, name in pairs}
    if len(names) < len(pairs):
        raise ValueError(f"{file} gives two names the same number. Give each its own.")
    void = next((value for value, name in names.items() if name.lower() == "ignore"), None)
    return Legend(str(file), dict(sorted(names.items())), ignore_index=void)


def _from_labelmap(file: Path) -> Legend:
    names: dict[int, str] = {}
    for number, line in enumerate(map(str.strip, read_text(file).splitlines()), 1):
        found = _LINE.fullmatch(line)
        if not line or (line.startswith("#") and found is None):
            continue
        if found is None or max(colour := [int(part) for part in found.groups()[1:4]]) > 255:
            raise ValueError(f"{file}, line {number} is not of the form name:red,green,blue.")
        if packed(colour) in names:
            raise ValueError(f"{file}, line {number} repeats the colour of {names[packed(colour)]!r}.")
        names[packed(colour)] = plain_name(found[1])
    if not names:
        raise ValueError(f"{file} names no class.")
    background = next((colour for colour, name in names.items() if name.lower() == "background"), 0)
    names = {background: names.get(background, "background")} | names
    return Legend(str(file), dict(enumerate(names.values())), names)
