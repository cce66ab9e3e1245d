"""Which heads each term scores in this step, and which of them is the model's answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from ._errors import NotYetKnown, SupervisionError, describe, listing
from ._nested import DROP, is_listed, items_of, rebuild, tensors_in
from ._patterns import as_index, covered, find, no_match
from ._term import Term
from ._tree import BARE, Node, Path, is_head, unstack, walk
from ._weights import resolution

_EVERYTHING = {"**", "*", "."}


@dataclass
class Layout:
    """What the last training step showed, to make sense of the fewer heads that come in eval mode."""

    main: Path | None = None
    names: list[list[str]] = field(default_factory=list)  # by term
    ndims: list[int] = field(default_factory=list)  # of each term's first head, unstacked


class Selection:
    """The heads of each term.

    Args:
        looks_single: For a term with ``stack_dim`` that has not been seen in training: whether a bare tensor
            is one head as it stands.
    """

    def __init__(
        self,
        nodes: list[Node],
        terms: Sequence[Term],
        main: str | None,
        *,
        training: bool,
        seen: Layout,
        looks_single: Callable[[Term, Tensor], bool],
    ) -> None:
        if not nodes:
            raise SupervisionError(
                "The network's output has no head. "
                "Return floating-point tensors, alone or in lists, tuples, dicts or dataclasses."
            )
        self.terms = terms
        self.training = training
        self._main = main
        self._seen = seen
        self._nodes = nodes = nodes if training else self._as_in_training(nodes)
        self.alone = not training and nodes[0].path is BARE and self._is_single(nodes[0].value, looks_single)
        self.by_term = self._for_lone_tensor(nodes[0].value) if self.alone else list(map(self._for_term, terms))
        if not any(self.by_term):
            raise (NotYetKnown if self.alone and main and seen.main is None else SupervisionError)(
                f"No term scores any of the heads that came: {listing(_head_names(self._nodes))}. "
                "Widen a term's heads=, or set main= to the head that the network returns in eval mode."
            )

    @cached_property
    def main(self) -> Node | None:
        """The model's answer; ``None`` where heads of a list tie for it."""
        if self.alone:
            return self._nodes[0]
        if self._main is not None:
            return self.one("main", self._main)
        scored = self._scored
        if "main" in scored:
            return scored["main"]
        order = {node.name: i for i, node in enumerate(self._nodes)}
        nodes = sorted(scored.values(), key=lambda node: order[node.name])
        first, *tied = finest([node for node in nodes if node.name.startswith("main/")] or nodes)
        return None if any(_part_in_a_list(first, node) for node in tied) else first

    @cached_property
    def _scored(self) -> dict[str, Node]:
        return {node.name: node for nodes in reversed(self.by_term) for node in nodes}

    def one(self, argument: str, pattern: str) -> Node:
        """The one head or container that ``pattern`` matches, preferring those that are scored."""
        hits = find(pattern, self._nodes)
        hits = [node for node in hits if node.name in self._scored] or hits
        if not hits:
            raise no_match(argument, pattern, _head_names(self._nodes))
        if len(hits) > 1:
            raise SupervisionError(
                f"{argument}={pattern!r} must match one head, but matches {listing(n.name for n in hits)}. Narrow it."
            )
        return self._scored.get(hits[0].name, hits[0])

    def answer(self) -> Node:
        """The main head, for uses that can't do without."""
        if self.main is None:
            raise SupervisionError(
                f"Several of the heads {listing(_head_names(self._nodes))} are equally fine, so which is the model's "
                "answer? Name it: DeepSupervisionLoss(..., main='-1') for the last, or main='0' for the first."
            )
        return self.main

    def within_main(self) -> set[str]:
        """The names of the scored heads that make up the main head."""
        main = self.answer()
        if main.name in self._scored:
            return {main.name}
        return {node.name for node in self._scored.values() if node.lies_in(main) or main.lies_in(node)}

    def answers(self) -> set[str]:
        """The names of the heads that are no side heads: the main one, and the finest of each other target."""
        main = self.within_main()
        tasks: dict[Any, list[Node]] = {}
        for term, nodes in zip(self.terms, self.by_term, strict=True):
            if nodes and not callable(term._target):
                tasks.setdefault(term._target, []).extend(nodes)
        others = [nodes for nodes in tasks.values() if main.isdisjoint(node.name for node in nodes)]
        return main | {node.name for nodes in others for node in finest(nodes)}

    def layout(self) -> Layout:
        main = self.main if self._main is not None else None
        return Layout(
            main=None if main is None else main.path,
            names=[[node.name for node in nodes] for nodes in self.by_term],
            ndims=[getattr(nodes[0].value, "ndim", 0) if nodes else 0 for nodes in self.by_term],
        )

    def positions(self, index: int) -> list[int] | None:
        """Where the heads that came to term ``index`` stand among those of training, if that can be told."""
        nodes, term = self.by_term[index], self.terms[index]
        names = self._seen.names[index] if self._seen.names else []
        if self._main is None and (self.alone or [node.name for node in nodes] == ["0"]):
            return [0]
        if all(node.name in names for node in nodes):
            return [names.index(node.name) for node in nodes]
        if self.alone and self._main is not None and _takes_all(term):
            position = term._weights.position_of(self._main)
            return None if position is None else [position]
        return None

    def _as_in_training(self, nodes: list[Node]) -> list[Node]:
        """An eval-mode output, with the wrapping that gives its heads the names that they have in training."""
        root = nodes[0].value
        if isinstance(root, Tensor) or any(node.name == "main" for node in nodes[1:]):
            return nodes
        patterns = [pattern for term in self.terms for pattern in (*term._heads, *term._exclude)]
        names = [*patterns, self._main or "", *(name for names in self._seen.names for name in names)]
        if any(name.startswith("main/") for name in names):  # WithSideHeads returns the network's own output
            return walk({"main": root})
        stands_for_main = self._main is not None and "." not in names and all(t._stack_dim is None for t in self.terms)
        if stands_for_main and is_listed(root) and len(root) == 1 and isinstance(root[0], Tensor):
            return walk(root[0])
        return nodes

    def _is_single(self, tensor: Tensor, looks_single: Callable[[Term, Tensor], bool]) -> bool:
        return all(
            tensor.ndim == self._seen.ndims[i] if self._seen.ndims else looks_single(term, tensor)
            for i, term in enumerate(self.terms)
            if term._stack_dim is not None
        )

    def _for_lone_tensor(self, tensor: Tensor) -> list[list[Node]]:
        """In eval mode, a bare tensor stands in for the main head."""
        path = BARE
        if self._main is not None:
            path = (_assumed_path(self._main) if self._seen.main is None else self._seen.main) or BARE
        node = Node(tensor, _name(path), path)
        self._nodes = [node]
        if len(self.terms) == 1 and self._main is None:
            return [[node]]
        named = self._main is not None or any("main" in term._heads + term._exclude for term in self.terms)
        if not named and not all(map(_takes_all, self.terms)):
            raise SupervisionError(
                f"The network returned one bare tensor {describe(tensor)}, and the terms choose their heads by name. "
                "Say which head it is: DeepSupervisionLoss(..., main='<name>')."
            )
        return [[node] if self._takes(term, node) else [] for term in self.terms]

    def _takes(self, term: Term, node: Node) -> bool:
        def covers(pattern: str) -> bool:
            return pattern == self._main or bool(covered(pattern, [node]))

        return any(map(covers, term._heads)) and not any(map(covers, term._exclude))

    def _for_term(self, term: Term) -> list[Node]:
        nodes = self._nodes
        stacks: dict[Node, list[Node]] = {}
        if term._stack_dim is not None:
            nodes, stacks = _with_stacks(self._nodes, term._heads, term._stack_dim)
            known = {node.name for node in self._nodes[1:]}
            self._nodes = [
                *self._nodes,
                *(n for parts in stacks.values() for n in parts if n.name not in known),
            ]
        chosen = self._find("heads", term._heads, nodes, stacks)
        excluded = self._find("exclude", term._exclude, nodes, stacks)
        kept = [n for n in nodes if n in chosen and not (excluded and any(n.lies_in(x) for x in excluded))]
        if self.training and not kept:
            raise SupervisionError(f"exclude={list(term._exclude)} leaves the term no head. Narrow it.")
        return [node if isinstance(node.value, Tensor) else _less(node, chosen | excluded) for node in kept]

    def _find(
        self, argument: str, patterns: Sequence[str], nodes: list[Node], stacks: dict[Node, list[Node]]
    ) -> set[Node]:
        found: set[Node] = set()
        for pattern in patterns:
            hits = find(pattern, nodes)
            if self.training and not hits:
                raise no_match(argument, pattern, _head_names([node for node in nodes if node not in stacks]))
            found.update(part for node in hits for part in stacks.get(node, (node,)))
        return found


def finest(nodes: Sequence[Node]) -> list[Node]:
    most = max(map(resolution, nodes))
    return [node for node in nodes if resolution(node) == most]


def _head_names(nodes: Sequence[Node]) -> list[str]:
    return [node.name for node in nodes if isinstance(node.value, Tensor)]


def _name(path: Path) -> str:
    return "/".join(key for key, _, _ in path) or "main"


def _assumed_path(pattern: str) -> Path:
    """The path that a pattern spells out, as far as it tells."""
    indices = [] if pattern == "." else [(level, as_index(level)) for level in pattern.split("/")]
    return tuple((level, min(index or 0, 0), index is not None) for level, index in indices)


def _takes_all(term: Term) -> bool:
    return not term._exclude and not _EVERYTHING.isdisjoint(term._heads)


def _part_in_a_list(one: Node, other: Node) -> bool:
    return next((mine[2] for mine, theirs in zip(one.path, other.path, strict=False) if mine != theirs), False)


def _with_stacks(nodes: list[Node], patterns: Sequence[str], dim: int) -> tuple[list[Node], dict[Node, list[Node]]]:
    """The nodes with each tensor that the patterns reach followed by the heads that it stacks."""
    nodes = [node for node in nodes if node.stack is None]
    parents = [pattern.rpartition("/")[0] or "." for pattern in patterns]
    reached = {node for pattern in (*patterns, *parents) for node in find(pattern, nodes)}
    stacks = {node: unstack(node, dim) for node in nodes if node in reached and isinstance(node.value, Tensor)}
    return [part for node in nodes for part in (node, *stacks.get(node, ()))], stacks


def _less(node: Node, taken: set[Node]) -> Node:
    """The container without the parts that are excluded or scored separately."""
    depth = len(node.path)
    inner = [[key for key, _, _ in n.path[depth:]] for n in taken if n is not node and n.lies_in(node)]
    rest = _without(node.value, inner)
    if not any(map(is_head, tensors_in(rest))):
        raise SupervisionError(
            f"Nothing is left of head {node.name!r} once its excluded and separately matched parts are taken out. "
            "Remove its pattern from heads=."
        )
    return Node(rest, node.name, node.path)


def _without(container: Any, paths: list[list[str]]) -> Any:
    if not paths:
        return container
    items = items_of(container)
    if [] in paths or items is None:
        return DROP
    rest = [(key, _without(item, [path[1:] for path in paths if path[0] == str(key)])) for key, item in items]
    return DROP if all(item is DROP for _, item in rest) else rebuild(container, rest)
