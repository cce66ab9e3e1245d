"""What a training step showed of the network's heads."""

from dataclasses import dataclass, field
from typing import Any

from .._tree import Level, Node, Path
from ._select import Selection


@dataclass
class Layout:
    """The heads of the last training step, which make sense of the fewer that come in eval mode.

    Attributes:
        main: The path of the main head; ``None`` where heads tied for it, or it was in doubt.
        names: The heads of each term, in the order of its list of weights.
        ndims: The number of axes of each term's first head, once unstacked.
        heads: The path and shape of every head, scored or not. Version 0.1 did not record them.
        target_shape: That of one sample's first target, at which the heads had those shapes.
        earlier: The names that were scored in the steps before, for a network whose heads come and go.
    """

    main: Path | None = None
    names: list[list[str]] = field(default_factory=list)
    ndims: list[int] = field(default_factory=list)
    heads: list[tuple[Path, tuple[int, ...]]] = field(default_factory=list)
    target_shape: tuple[int, ...] = ()
    earlier: frozenset[str] = frozenset()

    @classmethod
    def of(cls, selection: Selection, main: Node | None, target_shape: tuple[int, ...]) -> "Layout":
        return cls(
            None if main is None else main.path,
            [[node.name for node in nodes] for nodes in selection.by_term],
            [getattr(nodes[0].value, "ndim", 0) for nodes in selection.by_term],
            [(node.path, node.value.shape) for node in selection.heads()],
            target_shape,
        )

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Layout":
        main, names, ndims = (record["layout"][key] for key in ("main", "names", "ndims"))
        heads = [(_as_path(path), shape) for path, shape in record.get("heads", ())]
        return cls(None if main is None else _as_path(main), names, ndims, heads, record.get("target_shape", ()))

    def to_record(self) -> dict[str, Any]:
        """Plain data, for a checkpoint that loads weights-only."""
        main = None if self.main is None else tuple(map(tuple, self.main))
        heads = [(tuple(map(tuple, path)), tuple(shape)) for path, shape in self.heads]
        layout = {"main": main, "names": self.names, "ndims": self.ndims}
        return {"layout": layout, "heads": heads, "target_shape": self.target_shape}


def _as_path(levels: Any) -> Path:
    return tuple(Level(*level) for level in levels)
