"""The names that a data set gives its classes: in nnU-Net's or the Decathlon's dataset.json, or CVAT's labelmap.txt."""

import re
from pathlib import Path
from typing import NamedTuple

from deepsup.recipes._files import composed, read_json, read_text, warn
from deepsup.recipes._masks import packed

# CVAT's lines are "name:red,green,blue:parts:actions".
_LINE = re.compile(r"(.+?)\s*:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(:.*)?")


class Legend(NamedTuple):
    """Names by label value, and by colour as ``0xRRGGBB``, each in the order of the classes."""

    source: str
    by_value: dict[int, str]
    by_colour: dict[int, str]


def read_legend(folder: Path) -> Legend | None:
    """A file that can't be understood costs only the names, so it gets a warning."""
    for file, read in ((folder / "dataset.json", _from_dataset), (folder / "labelmap.txt", _from_labelmap)):
        if file.is_file():
            try:
                return read(file)
            except ValueError as error:
                warn(f"{error} Its class names are not used; data.class_names can state them.")
    return None


def _from_dataset(file: Path) -> Legend:
    content = read_json(file)
    labels = content.get("labels") if isinstance(content, dict) else None
    if not isinstance(labels, dict) or not labels:
        raise ValueError(f'{file} has no "labels" that pair names with numbers.')
    # The Decathlon writes "1": "liver", and nnU-Net "liver": 1, or "organs": [1, 2] for a region of several classes.
    if all(key.strip().isdecimal() and isinstance(name, str) for key, name in labels.items()):
        pairs = [(value, name) for value, name in labels.items()]
    else:
        pairs = [(v[0] if isinstance(v, list) and len(v) == 1 else v, name) for name, v in labels.items()]
    if odd := [name for value, name in pairs if not re.fullmatch(r"\s*\d+(\.0*)?\s*", str(value))]:
        raise ValueError(f"{file} gives {odd[0]!r} no single number, and regions of several labels are not supported.")
    names = {int(float(value)): composed(name.strip()) for value, name in pairs}
    if len(names) < len(pairs):
        raise ValueError(f"{file} gives two names the same number.")
    return Legend(str(file), dict(sorted(names.items())), {})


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
        names[packed(colour)] = composed(found[1])
    if not names:
        raise ValueError(f"{file} names no class.")
    background = next((colour for colour, name in names.items() if name.lower() == "background"), 0)
    names = {background: names.get(background, "background")} | names
    return Legend(str(file), dict(enumerate(names.values())), names)
