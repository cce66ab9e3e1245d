"""A preview of the data for ``deepsup-check``: what it holds, and some samples as the network gets them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from deepsup.recipes._data._case import Case
from deepsup.recipes._data.files._masks import colour_of

SAMPLES = 12
_COLUMNS, _SIDE, _GAP = 4, 256, 4  # a panel's longer side, and the gap between two, in pixels


class CaseStatistics(NamedTuple):
    """What one case's files hold.

    Attributes:
        counts: Of each class: its pixels, its boxes, its labelled points, or 1.
        shape: Channels first.
        values: The lowest and the highest.
    """

    counts: Mapping[str, int]
    shape: Sequence[int]
    values: Sequence[float]
    spacing: Sequence[float] = ()

    @classmethod
    def of(cls, counts: Mapping[str, int], image: Tensor, spacing: Sequence[float] = ()) -> "CaseStatistics":
        return cls(counts, image.shape, [float(each) for each in image.nan_to_num().aminmax()], spacing)


class Drawing(NamedTuple):
    """A sample's image ``(C, H, W)``, and its labels.

    Attributes:
        classes: ``(H, W)``: 0 for the background, and -1 for what is ignored.
        boxes: Each a class's number, its name, and x1, y1, x2, y2 as fractions of the image. A point has no area.
    """

    image: Tensor
    classes: Tensor | None = None
    boxes: Sequence[tuple[int, str, Sequence[float]]] = ()
    caption: str = ""


def tables_of(
    splits: Mapping[str, Sequence[Case]],
    statistics: Mapping[str, Sequence[CaseStatistics]],
    names: Sequence[str],
    unit: str,
) -> list[list[list[str]]]:
    """Tables of the splits, the classes and the ranges. ``unit`` is what the statistics count."""
    sizes = [[split, f"{len(cases):,}", f"{len({case.group for case in cases}):,}"] for split, cases in splits.items()]
    ranges = _range_table([each for found in statistics.values() for each in found])
    return [[["split", "cases", "groups"], *sizes], _class_table(statistics, names, unit), ranges]


def _class_table(
    statistics: Mapping[str, Sequence[CaseStatistics]], names: Sequence[str], unit: str
) -> list[list[str]]:
    """Each class's share of each split."""
    totals = {split: Counter[str]() for split in statistics}
    for split, found in statistics.items():
        for each in found:
            totals[split].update(each.counts)
    rows = [
        [name, *(f"{100 * counts[name] / max(counts.total(), 1):.3g}%" for counts in totals.values())]
        for name in dict.fromkeys([*names, *(name for counts in totals.values() for name in counts)])
    ]
    return [["class", *(f"of {split}'s {unit}" for split in totals)], *rows]


def _range_table(statistics: Sequence[CaseStatistics]) -> list[list[str]]:
    """Axis by axis, over all cases."""
    fields: dict[str, list[Sequence[float]]] = {
        "channels × size": [each.shape for each in statistics],
        "spacing, mm": [each.spacing for each in statistics],
        "lowest value": [each.values[:1] for each in statistics],
        "highest value": [each.values[1:] for each in statistics],
    }
    rows = [
        [name, *(" × ".join(f"{x:.5g}" for x in row) for row in np.percentile(found, [0, 50, 100], 0))]
        for name, found in fields.items()
        if found[0]
    ]
    return [["of a case", "least", "median", "most"], *rows]


def draw_samples(samples: Sequence[Drawing], path: Path) -> None:
    """All share one scale of brightness, so that a case that is darker than the others shows."""
    low, high = min(each.image.min() for each in samples), max(each.image.max() for each in samples)
    step, rows = _SIDE + _GAP, -(-len(samples) // _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * step - _GAP, rows * step - _GAP), "white")
    for index, drawing in enumerate(samples):
        panel = _panel(drawing._replace(image=(drawing.image - low) / (high - low).clamp_min(1e-9)))
        sheet.paste(panel, (index % _COLUMNS * step, index // _COLUMNS * step))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def _panel(drawing: Drawing) -> Image.Image:
    pixels = 255 * (drawing.image[:3] if len(drawing.image) > 2 else drawing.image[:1].expand(3, -1, -1)).movedim(0, -1)
    for label in drawing.classes.unique().tolist() if drawing.classes is not None else ():
        tint = torch.tensor(colour_of(label) if label > 0 else (128, 128, 128), dtype=pixels.dtype)
        pixels = torch.where((drawing.classes == label)[..., None], pixels.lerp(tint, 0.45 * (label != 0)), pixels)
    height, width = (round(side * _SIDE / max(pixels.shape[:2])) for side in pixels.shape[:2])
    panel = Image.fromarray(pixels.byte().numpy()).resize((width, height), Image.Resampling.NEAREST)
    pen = ImageDraw.Draw(panel)
    for label, name, box in drawing.boxes:
        left, top, right, bottom = (share * side for share, side in zip(box, (width, height) * 2, strict=True))
        pen.rectangle((left - 2, top - 2, right + 1, bottom + 1), outline=colour_of(label + 1), width=2)
        pen.text((left + 3, top + 2), name, fill=colour_of(label + 1))
    pen.text((4, 3), drawing.caption, fill="white", stroke_width=1, stroke_fill="black")
    return panel
