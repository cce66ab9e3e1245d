"""The heads of the last training step, from a record of format 1.

Release 0.2 stored each head's path and shape, and 0.1 only the names of each term's heads.
"""

from collections import defaultdict
from typing import Any

from ..supervision._criterion import DeepSupervisionLoss, specs_of
from ..supervision._tree import Level, Path, name_of
from ..supervision.planning._layout import Layout, TrainedHead, as_path


def layout_of_format_1(record: dict[str, Any], criterion: DeepSupervisionLoss) -> Layout:
    stored, specs = record["layout"], specs_of(criterion)
    if len(stored["names"]) != len(specs):
        return Layout()
    main = None if stored["main"] is None else as_path(stored["main"])
    terms = list(zip(specs, stored["names"], stored["ndims"], strict=True))
    stack_dims = {name: spec.stack_dim for spec, names, _ in terms for name in names if spec.stack_dim is not None}
    shapes = {as_path(path): tuple(shape) for path, shape in record.get("heads", ())}
    if not shapes and all(ndim or spec.takes_losses for spec, _, ndim in terms):  # a container's name shows no heads
        ndims = {name: ndim for _, names, ndim in terms for name in names}
        paths = _paths_of(list(ndims), main or ())
        shapes = {paths[name]: (0,) * ndim for name, ndim in ndims.items()}
        main = main and paths.get(name_of(main), main)
    heads = [TrainedHead(path, shape, stack_dims.get(name_of(path))) for path, shape in shapes.items()]
    return Layout(heads, main, record.get("target_shape", ()))


def _paths_of(names: list[str], main: Path) -> dict[str, Path]:
    """A container whose keys are all numbers was a list, unless the main head's path shows otherwise."""
    keys: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    split = {name: tuple(name.split("/")) for name in names}
    for levels in split.values():
        for depth, key in enumerate(levels):
            keys[levels[:depth]][key] = None
    known = {tuple(level.key for level in main[:depth]): level for depth, level in enumerate(main)}

    def level(parent: tuple[str, ...], key: str) -> Level:
        siblings, beside = list(keys[parent]), known.get(parent)
        if not (all(map(str.isdecimal, siblings)) if beside is None else beside.listed):
            return Level(key, siblings.index(key) - len(siblings), False)
        return Level(key, int(key) - (max(map(int, siblings)) + 1 if beside is None else beside.length), True)

    return {name: tuple(level(each[:i], key) for i, key in enumerate(each)) for name, each in split.items()}
