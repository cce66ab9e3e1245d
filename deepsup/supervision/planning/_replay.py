"""Which head of the last training step each output of eval mode stands for.

================================  ====================================================================
eval mode's output, at each level stands for
================================  ====================================================================
named heads                       those of the same names
a bare tensor, or a list of one   the main head; a stack, if it has as many axes as the stack had
a list as long as in training     the same positions
a shorter list                    the last heads if the main head is last, the first if it is first
a longer list                     more of the same
anything else                     nothing: it is an extra output, which no term may score
================================  ====================================================================

In a container that doesn't hold the main head, its finest part takes that role.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from .._nested import is_list_of_one, is_listed
from .._patterns import matches
from .._tree import BARE, Level, Node, Path, name_of, unstack, walk
from ..deferred._head import UNKNOWN_SHAPE
from ._layout import Layout


@dataclass(eq=False)
class _TrainedNode:
    """A head, stack or container of training. ``shape`` is that of its largest head."""

    path: Path
    shape: tuple[int, ...]
    stack_dim: int | None = None
    parts: dict[str, "_TrainedNode"] = field(default_factory=dict)

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def example(self) -> Level:
        """The level of its last part, which shows what kind of container it is, and how long."""
        return next(reversed(self.parts.values())).path[-1]

    def all_paths(self) -> Iterator[Path]:
        yield self.path
        for part in self.parts.values():
            yield from part.all_paths()


_Pair = tuple[Level, _TrainedNode, Node | None]


class Replay:
    """The output of training again, with the values of eval mode where it has any, so that it can be planned alike.

    Attributes:
        nodes: As ``walk`` would give them. What eval mode lacks has ``is_absent``.
        stacks: The heads of each stack among the nodes.
        extras: The nodes that stand for nothing of training.
        ambiguous: The containers of which it is not known which parts it has. The first ones were taken.
        is_rearranged: A list is shorter, or a tensor has replaced a container.
        is_main_known: The main head lies in no ambiguous container.
    """

    def __init__(self, returned: list[Node], layout: Layout, main: str | None) -> None:
        self.nodes: list[Node] = []
        self.stacks: dict[Node, list[Node]] = {}
        self.extras: set[Node] = set()
        self.ambiguous: list[Node] = []
        self.is_rearranged, self.is_main_known = False, True
        root = _tree_of(layout)
        self._main = _main_path(root, main, layout.main)
        returned = walk({"main": returned[0].value}) if _lies_under_main(returned, root) else returned
        self._items: dict[Path, list[Node]] = defaultdict(list)
        for node in returned[1:]:
            self._items[node.path[:-1]].append(node)
        self._match(root, (), returned[0], self.nodes)

    def _match(self, place: _TrainedNode, path: Path, returned: Node | None, nodes: list[Node]) -> Node:
        """Add the node of this place to ``nodes``, and those of its parts."""
        items = None if returned is None else self._items_like(place, returned)
        if returned is not None and items is None:
            returned = self._as_one_head(place, returned)
        is_present = items is not None or (returned is not None and not place.parts)
        is_tensor = not place.parts or place.stack_dim is not None
        node = Node(None, name_of(path), path or (BARE if is_tensor else ()), trained_shape=place.shape)
        if returned is not None and is_present:
            node.value, node.stack, node.returned = returned.value, returned.stack, returned
            node.depth = 0 if returned.path is BARE else len(returned.path)
        elif is_tensor:
            node.value = torch.empty(place.shape, device="meta")
        node.is_absent = not is_present
        nodes.append(node)
        if place.parts:
            nodes = self.stacks.setdefault(node, []) if is_tensor else nodes
            pairs = (
                self._without_items(place, node, returned) if items is None else self._with_items(place, node, items)
            )
            parts = {level.key: self._match(part, (*path, level), item, nodes).value for level, part, item in pairs}
            node.value = parts if node.value is None else node.value
        return node

    def _items_like(self, place: _TrainedNode, returned: Node) -> list[Node] | None:
        """The returned node's items, if it is the kind of container that training had here."""
        if not place.parts:
            return None
        if not returned.is_leaf:
            return self._items[returned.path] if is_listed(returned.value) == place.example.listed else None
        is_stack = place.stack_dim is not None and returned.value.ndim == len(place.shape) + 1
        return unstack(returned, place.stack_dim or 0) if is_stack else None

    def _as_one_head(self, place: _TrainedNode, returned: Node) -> Node | None:
        head = self._items[returned.path][0] if is_list_of_one(returned.value) else returned
        if head.is_leaf and (place.parts or place.shape == UNKNOWN_SHAPE or head.value.ndim == len(place.shape)):
            return head
        self._add_extra(returned)
        return None

    def _without_items(self, place: _TrainedNode, node: Node, head: Node | None) -> list[_Pair]:
        lead = None if head is None else self._lead(place, node)
        self.is_rearranged |= head is not None
        return [(part.path[-1], part, head if part is lead else None) for part in place.parts.values()]

    def _with_items(self, place: _TrainedNode, node: Node, items: list[Node]) -> list[_Pair]:
        parts, by_key = place.parts, {item.path[-1].key: item for item in items}
        levels = {key: part.path[-1] for key, part in parts.items()}
        if place.example.listed:
            trained, length = place.example.length, items[0].path[-1].length
            offset = self._offset(place, node, trained - length) if length < trained else 0
            by_key = {str(int(key) + offset): item for key, item in by_key.items()}
            parts = parts | dict.fromkeys(map(str, range(trained, length)), parts[place.example.key])
            levels = {key: Level(key, int(key) - max(trained, length), True) for key in parts}
        for key in by_key.keys() - parts.keys():
            self._add_extra(by_key[key])
        return [(levels[key], part, by_key.get(key)) for key, part in parts.items()]

    def _offset(self, place: _TrainedNode, node: Node, missing: int) -> int:
        """How many of a shorter list's missing items were at its start."""
        self.is_rearranged = True
        lead = self._lead(place, node).path[-1]
        if lead.key == "0" or lead.from_end == -1 or missing == lead.length - 1:
            return min(int(lead.key), missing)
        self.ambiguous.append(node)
        self.is_main_known &= not self._holds_main(place)
        return 0

    def _lead(self, place: _TrainedNode, node: Node) -> _TrainedNode:
        """The part that is kept when others are left out."""
        parts = list(place.parts.values())
        most = max(part.pixels for part in parts)
        first, *tied = list(filter(self._holds_main, parts)) or [part for part in parts if part.pixels == most]
        if tied:
            self.ambiguous.append(node)
        return first

    def _holds_main(self, place: _TrainedNode) -> bool:
        return self._main is not None and self._main[: len(place.path)] == place.path

    def _add_extra(self, node: Node) -> None:
        self.nodes.append(node)
        self.extras.add(node)
        for item in () if node.is_leaf else self._items[node.path]:
            self._add_extra(item)


def _tree_of(layout: Layout) -> _TrainedNode:
    heads = sorted(layout.heads, key=lambda head: [level.from_end for level in head.path])
    root = _TrainedNode((), heads[0].shape)
    for path, shape, stack_dim in heads:
        place = root
        for depth, level in enumerate(path, 1):
            place.shape = max(place.shape, shape, key=lambda each: math.prod(each[2:]))
            place.stack_dim = stack_dim if depth == len(path) else None
            place = place.parts.setdefault(level.key, _TrainedNode(path[:depth], shape))
    return root


def _main_path(root: _TrainedNode, stated: str | None, trained: Path | None) -> Path | None:
    """``main=`` may have been given or changed since the training step."""
    if stated is None or (trained is not None and (matches(stated, trained) or name_of(trained) == stated)):
        return trained
    hits = [path for path in root.all_paths() if matches(stated, path)]
    return hits[0] if len(hits) == 1 else None


def _lies_under_main(returned: list[Node], root: _TrainedNode) -> bool:
    """Whether the output is that of the network inside ``WithSideHeads``, which in training lies under ``main``."""
    if returned[0].is_leaf or "main" not in root.parts or not root.parts["main"].parts:
        return False
    keys = {node.path[0].key for node in returned[1:]}
    return "main" not in keys and (is_listed(returned[0].value) or not keys <= root.parts.keys())
