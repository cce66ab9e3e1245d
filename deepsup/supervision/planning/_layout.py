"""What a training step showed of the network's heads."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Size

from .._tree import BARE, Level, Node, Path
from ._select import Selection


class TrainedHead(NamedTuple):
    """A head without its values.

    Attributes:
        path: Empty for a bare tensor.
        shape: With 0 for a length that is not known.
        stack_dim: The axis along which it was cut from a stack.
    """

    path: Path
    shape: tuple[int, ...]
    stack_dim: int | None = None


@dataclass
class Layout:
    """The output of the last training step, which eval mode replays. Empty before any.

    Attributes:
        heads: All of them, scored or not.
        main: The path of the main head, if there was one.
        target_shape: That of one sample's first target, at which the heads had their shapes.
        earlier: The names of heads and containers in any step so far, for a network whose heads come and go.
    """

    heads: list[TrainedHead] = field(default_factory=list)
    main: Path | None = None
    target_shape: tuple[int, ...] = ()
    earlier: frozenset[str] = frozenset()

    @classmethod
    def of(cls, selection: Selection, main: Node | None, target_shape: tuple[int, ...], before: "Layout") -> "Layout":
        heads = [
            TrainedHead(() if node.path is BARE else node.path, node.known_shape, node.stack and node.stack[0])
            for node in selection.heads()
        ]
        names = before.earlier.union([node.name for node in selection.nodes])
        return cls(heads, None if main is None else main.path, target_shape, names)

    def shape_of(self, path: Path, target_shape: tuple[int, ...]) -> Size | None:
        """What a head would measure, if the images have the size that they had."""
        shapes = [Size(head.shape) for head in self.heads if head.path == path and self.target_shape == target_shape]
        return next(iter(shapes), None)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Layout":
        heads = [TrainedHead(as_path(path), shape, stack_dim) for path, shape, stack_dim in record["heads"]]
        main = None if record["main"] is None else as_path(record["main"])
        return cls(heads, main, record["target_shape"], frozenset(record["earlier"]))

    def to_record(self) -> dict[str, Any]:
        """The layout as plain data, for a checkpoint that loads weights-only."""
        return {
            "heads": [(tuple(map(tuple, path)), tuple(shape), stack_dim) for path, shape, stack_dim in self.heads],
            "main": None if self.main is None else tuple(map(tuple, self.main)),
            "target_shape": self.target_shape,
            "earlier": sorted(self.earlier),
        }


def as_path(levels: Any) -> Path:
    return tuple(Level(*level) for level in levels)
