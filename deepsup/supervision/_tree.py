"""A network's outputs as a tree of named heads."""

import math
from collections import deque
from collections.abc import Iterator, ValuesView
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from ._errors import SupervisionError, describe
from ._nested import classes_first, computed, deferred_in, is_listed, items_of, tensors_in
from .deferred._head import HEAD_TYPES, UNKNOWN_SHAPE, Deferred, Skipped, call_of

MAX_DEPTH = 32
MAX_HEADS = 10_000
MAX_CONTAINERS = 100_000


class Level(NamedTuple):
    """One level of a head's path.

    Attributes:
        key: The key, or the position as text.
        from_end: The position from the end: -1 is the last, and 0 means that it is not known.
        listed: Whether the container is a list or a stack, whose items go by position.
    """

    key: str
    from_end: int
    listed: bool

    @property
    def length(self) -> int:
        """The length of the list that this is a position in."""
        return int(self.key) - self.from_end


Path = tuple[Level, ...]

BARE: Path = (Level("main", -1, False),)


@dataclass(slots=True, eq=False)
class Node:
    """A head, or a container with heads below it.

    Attributes:
        name: Its path as text. In eval mode, name and path are those of the training head that it stands for.
        stack: The axis and index at which it was cut from a stacked tensor.
        returned: In eval mode, the node under the name that tags and messages show.
        depth: In eval mode, how many levels of the path the output really has.
        trained_shape: In eval mode, its shape in training; for a container, that of its largest head.
        is_absent: It stands in for a part of the training output that eval mode lacks, and has no values.
        class_dim: The axis of ``value`` that holds the classes.
    """

    value: Any
    name: str
    path: Path
    stack: tuple[int, int] | None = None
    returned: "Node | None" = None
    depth: int | None = None
    trained_shape: tuple[int, ...] | None = None
    is_absent: bool = False
    class_dim: int = 1

    @property
    def is_leaf(self) -> bool:
        """Whether it is one head, and no container."""
        return isinstance(self.value, HEAD_TYPES)

    @property
    def shape(self) -> tuple[int, ...]:
        """A head's, with the classes on axis 1."""
        return self.ordered(self.value.shape)

    @property
    def known_shape(self) -> tuple[int, ...]:
        """The shape of ``value``, if it takes no computing."""
        shape = call_of(self.value).known_shape() if isinstance(self.value, Deferred) else self.value.shape
        return UNKNOWN_SHAPE if shape is None else shape

    def ordered(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self.class_dim == 1 or len(shape) < 3 else (shape[0], shape[-1], *shape[1:-1])

    def computed(self) -> "Node":
        """The node with tensors for its deferred heads, and the classes on axis 1."""
        value = computed(self.value)
        if self.class_dim == 1:
            return self if value is self.value else replace(self, value=value)
        trained = self.trained_shape and self.ordered(self.trained_shape)
        return replace(self, value=classes_first(value), trained_shape=trained, class_dim=1)

    def read_with(self, class_dim: int) -> "Node":
        """The node as a term with this ``class_dim`` sees it. Nothing is computed."""
        if class_dim == self.class_dim == 1:
            return self
        node = replace(self, class_dim=class_dim)
        return node if deferred_in(node.value) else node.computed()

    @property
    def label(self) -> str:
        return self.name if self.returned is None else self.returned.name

    def as_returned(self) -> "Node":
        return self if self.returned is None else replace(self.returned, value=self.value)

    def lies_in(self, other: "Node") -> bool:
        return self.path[: len(other.path)] == other.path


def gather(outputs: Any) -> dict[str, Tensor]:
    """Name every floating-point tensor in ``outputs`` by its path, in order.

    Walks lists, tuples, dicts, named tuples and dataclasses. A bare tensor is the head ``"main"``.
    ``None``, numbers, strings, and integer or boolean tensors are not heads. A :class:`Deferred` is computed.

    >>> import torch
    >>> x = torch.zeros(2, 3)
    >>> list(gather({"out": x, "aux": [x, None, x], "index": x.long()}))
    ['out', 'aux/0', 'aux/2']
    """
    heads = [node for node in walk(outputs) if node.is_leaf and not isinstance(node.value, Skipped)]
    return {node.name: computed(node.value) for node in heads}


def is_head(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, Deferred)


def name_of(path: Path) -> str:
    return "/".join(level.key for level in path) or "main"


def resolution(node: Node) -> int:
    """The pixels of a head, or of a container's largest tensor. Class logits have one."""
    if node.trained_shape is not None and (pixels := math.prod(node.ordered(node.trained_shape)[2:])):
        return pixels
    return max(math.prod(node.ordered(head.shape)[2:]) for head in tensors_in(node.value, HEAD_TYPES))


def check_count(heads: int) -> None:
    if heads > MAX_HEADS:
        raise SupervisionError(
            f"The output has over {MAX_HEADS:,} heads. Score many at once as one tensor, with no stack_dim."
        )


def walk(outputs: Any) -> list[Node]:
    """All heads and the containers that hold them, each container before its contents."""
    if isinstance(outputs, HEAD_TYPES):
        return [Node(outputs, "main", BARE)] if is_head(outputs) else []
    walker = _Walker()
    walker.visit(outputs, "", ())
    if walker.nodes:
        walker.nodes[0].name = "main"
    return walker.nodes


def unstack(node: Node, dim: int) -> list[Node]:
    """The heads that ``node`` holds along axis ``dim``, named one level down."""
    if not -node.value.ndim <= dim < node.value.ndim:
        raise SupervisionError(
            f"Head {node.name!r} has shape {tuple(node.value.shape)}, so no axis {dim} to unstack. "
            "Correct stack_dim, or give this head a Term without it."
        )
    check_count(node.value.shape[dim])
    prefix, path = ("", ()) if node.path is BARE else (f"{node.name}/", node.path)
    slices = computed(node.value).unbind(dim)
    return [
        Node(value, f"{prefix}{i}", (*path, Level(str(i), i - len(slices), True)), (dim, i))
        for i, value in enumerate(slices)
    ]


def _hides_heads(value: Any) -> bool:
    """Whether it is a kind of container that is not walked. Looking into an iterator would use it up."""
    contents = vars(value).values() if isinstance(value, SimpleNamespace) else value
    if isinstance(contents, ValuesView | deque):
        return any(map(is_head, tensors_in(list(contents), HEAD_TYPES)))
    return isinstance(value, Iterator)


class _Walker:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._names: set[str] = set()
        self._open: list[int] = []
        self._containers = 0

    def visit(self, container: Any, name: str, path: Path) -> None:
        items = items_of(container)
        if items is None:
            if _hides_heads(container):
                raise SupervisionError(
                    f"The output holds {describe(container)} at {name or '.'!r}, whose tensors would not be scored. "
                    "Return a list or a dict in its place."
                )
            return
        self._enter(container, name)
        self.nodes.append(Node(container, name, path))
        start, listed, prefix = len(self.nodes), is_listed(container), f"{name}/" if path else ""
        for from_end, (key, item) in enumerate(items, -len(items)):
            text, before = str(key), len(self.nodes)
            child = (*path, Level(text, from_end, listed))
            if not isinstance(item, HEAD_TYPES):
                self.visit(item, prefix + text, child)
            elif is_head(item):
                self._add_head(Node(item, prefix + text, child))
            if not listed and len(self.nodes) > before and (text in ("", ".") or "*" in text):
                raise SupervisionError(
                    f"The output key {text!r} can't name a head, since patterns give '*' and '.' a meaning "
                    "and a name can't be empty. Rename the key."
                )
        if len(self.nodes) == start:
            self.nodes.pop()
        self._open.pop()

    def _enter(self, container: Any, name: str) -> None:
        if id(container) in self._open:
            raise SupervisionError(f"The output holds itself at {name!r}. Return it without that reference.")
        self._open.append(id(container))
        self._containers += 1
        if len(self._open) > MAX_DEPTH:
            raise SupervisionError(f"The output is nested over {MAX_DEPTH} deep at {name!r}. Flatten it.")
        if self._containers > MAX_CONTAINERS:
            raise SupervisionError(f"The output has over {MAX_CONTAINERS:,} containers. Return tensors instead.")

    def _add_head(self, node: Node) -> None:
        if node.name in self._names:
            raise SupervisionError(f"Two outputs are both named {node.name!r}. Rename one of their keys.")
        self._names.add(node.name)
        check_count(len(self._names))
        self.nodes.append(node)
