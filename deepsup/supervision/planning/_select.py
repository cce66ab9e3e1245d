"""From patterns to the heads of each term, and which head is the main one."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._errors import SupervisionError, listing
from .._nested import DROP, items_of, rebuild, tensors_in
from .._patterns import find, no_match
from .._term import TermSpec
from .._tree import Node, check_count, is_head, resolution, unstack
from ..deferred._head import HEAD_TYPES

Unstack = Callable[[Node, int], list[Node] | None]
"""The heads that a tensor stacks on an axis, or ``None`` if it is one head."""

_SIDE_NAME = re.compile(r"(^|/)(aux|side)([0-9_/]|$)")
_EXTRA_NAME = re.compile(r"(^|/)(pooler_output|(\w+_)?(loss|hidden_states?|attentions|router_logits))(/\d+)?$")


@dataclass(slots=True)
class Selection:
    """The heads of one output.

    Attributes:
        nodes: All heads and containers, and then the heads that were cut from stacks.
        by_term: What each term scores.
        stacks: The tensors among ``nodes`` that were cut, with their heads.
        teachers: The head that teaches each term with ``teacher=``, if it is there.
        losses: The heads that are precomputed losses.
    """

    nodes: list[Node]
    by_term: list[list[Node]]
    stacks: dict[Node, list[Node]] = field(default_factory=dict)
    teachers: dict[TermSpec, Node] = field(default_factory=dict)
    losses: set[Node] = field(default_factory=set)

    def heads(self) -> list[Node]:
        return [node for node in self.nodes if node.is_leaf and node not in self.stacks]

    def scored(self) -> dict[str, Node]:
        """The scored heads by name. Where terms share a container, it is as the first of them sees it."""
        return {node.name: node for nodes in reversed(self.by_term) for node in nodes}

    def as_returned(self) -> "Selection":
        """The selection under the names that eval mode shows, for the patterns that choose among tags or files."""
        nodes, *by_term = ([node.as_returned() for node in each] for each in (self.nodes, *self.by_term))
        return Selection(nodes, by_term)

    def without_absent(self) -> "Selection":
        nodes, *by_term = ([node for node in each if not node.is_absent] for each in (self.nodes, *self.by_term))
        return replace(self, nodes=nodes, by_term=by_term)


def select(nodes: list[Node], specs: Sequence[TermSpec], *, strict: bool, cut: Unstack = unstack) -> Selection:
    """The heads of each term. ``strict`` refuses a pattern that matches nothing."""
    selection = Selection(nodes, [])
    for spec in specs:
        heads = _for_term(selection, spec, strict, cut)
        if spec.takes_losses:  # eval mode may return predictions in their place
            heads = [node for node in heads if strict or getattr(node.value, "ndim", None) == 0]
            selection.losses.update(heads)
        for node in heads if spec.class_dim != 1 else ():
            node.class_dim = spec.class_dim
        selection.by_term.append(heads)
    return selection


def one(selection: Selection, argument: str, pattern: str) -> Node:
    """The one head or container that ``pattern`` matches, preferring those that are scored."""
    scored, hits = selection.scored(), find(pattern, selection.nodes)
    hits = [node for node in hits if node.name in scored] or hits
    if not hits:
        raise no_match(argument, pattern, head_names(selection.nodes))
    if len(hits) > 1:
        raise SupervisionError(
            f"{argument}={pattern!r} must match one head, but matches {listing(n.label for n in hits)}. Narrow it."
        )
    return scored.get(hits[0].name, hits[0])


def default_main(selection: Selection) -> Node | None:
    """The head named ``main``, scored or not; else the finest under ``main/``, or scored. ``None`` where heads tie."""
    scored = selection.scored()
    if "main" in scored:
        return scored["main"]
    candidates = [node for node in scored.values() if node not in selection.losses] or list(scored.values())
    candidates = (
        [node for node in candidates if node.name.startswith("main/")]
        or [node for node in selection.heads() if node.name == "main" or node.name.startswith("main/")]
        or candidates
    )
    first, *tied = finest([node for node in candidates if not names_a_side_head(node.name)] or candidates)
    return None if tied else first


def finest(nodes: list[Node]) -> list[Node]:
    if len(nodes) == 1:
        return nodes
    sizes = list(map(resolution, nodes))
    most = max(sizes)
    return [node for node, size in zip(nodes, sizes, strict=True) if size == most]


def names_a_side_head(name: str) -> bool:
    """Whether a name, or a pattern, is one that networks give their auxiliary heads."""
    return _SIDE_NAME.search(name.removesuffix("*")) is not None


def hugging_face_extras(spec: TermSpec, heads: list[Node], main: str | None) -> list[str]:
    """What a Hugging Face model returns beside its prediction, if a term took that only because it takes all."""
    if spec.heads != ("**",) or spec.takes_losses:
        return []
    extras = [node.label for node in heads if _EXTRA_NAME.search(node.label) and node.label != main]
    return extras if len(extras) < len(heads) else []


def head_names(nodes: Sequence[Node]) -> list[str]:
    return [node.label for node in nodes if node.is_leaf]


def _for_term(selection: Selection, spec: TermSpec, strict: bool, cut: Unstack) -> list[Node]:
    nodes, taught_by = selection.nodes, () if spec.teacher is None else (spec.teacher,)
    stacks: dict[Node, list[Node]] = {}
    if spec.stack_dim is not None:
        cut_before = {part for parts in selection.stacks.values() for part in parts}
        nodes = [node for node in nodes if node not in cut_before]
        nodes, stacks = _with_stacks(nodes, (*spec.heads, *taught_by), spec.stack_dim, cut)
        known = {node.name for node in selection.nodes[1:]}
        selection.nodes = [*selection.nodes, *(n for parts in stacks.values() for n in parts if n.name not in known)]
        selection.stacks = stacks | selection.stacks
    elif spec.heads == ("**",) and spec.takes_all:
        return [node for node in nodes if node.is_leaf]

    def found(argument: str, patterns: Sequence[str]) -> set[Node]:
        hits: set[Node] = set()
        for pattern in patterns:
            matched = find(pattern, nodes)
            if strict and not matched:
                raise no_match(argument, pattern, head_names([node for node in nodes if node not in stacks]))
            hits.update(part for node in matched for part in stacks.get(node, (node,)))
        return hits

    chosen, excluded = found("heads", spec.heads), found("exclude", spec.exclude)
    if taught_by:
        teachers = found("teacher", taught_by)
        if not strict and not any(node.path for node in teachers):  # without its head, "main" is the whole output
            return []
        selection.teachers[spec] = _one_teacher(spec, teachers, [node for node in nodes if node not in stacks])
        excluded |= teachers
    kept = [n for n in nodes if n in chosen and not (excluded and any(n.lies_in(x) for x in excluded))]
    if strict and not kept:
        if taught_by:
            raise SupervisionError(f"teacher={spec.teacher!r} has no student among its term's heads. Widen heads=.")
        raise SupervisionError(f"exclude={list(spec.exclude)} leaves the term no head. Narrow it.")
    return [node if node.is_leaf else _remainder(node, chosen | excluded) for node in kept]


def _one_teacher(spec: TermSpec, matched: set[Node], nodes: list[Node]) -> Node:
    heads = [node for node in nodes if node.is_leaf and any(map(node.lies_in, matched))]
    if len(heads) > 1:
        raise SupervisionError(
            f"teacher={spec.teacher!r} must match one head, but matches {listing(head_names(heads))}. Narrow it."
        )
    return heads[0]


def _with_stacks(
    nodes: list[Node], patterns: Sequence[str], dim: int, cut: Unstack
) -> tuple[list[Node], dict[Node, list[Node]]]:
    """The nodes, with each stack that the patterns reach followed by its heads."""
    parents = [pattern.rpartition("/")[0] or "." for pattern in patterns]
    reached = {node for pattern in (*patterns, *parents) for node in find(pattern, nodes)}
    tensors = [node for node in nodes if node.is_leaf]
    stacks, count = {}, len(tensors)
    for node in tensors:
        if node in reached and (parts := cut(node, dim)) is not None:
            stacks[node], count = parts, count + len(parts) - 1
            check_count(count)
    return [part for node in nodes for part in (node, *stacks.get(node, ()))], stacks


def _remainder(container: Node, taken: set[Node]) -> Node:
    """The container without the parts that are excluded or scored separately."""
    if container.is_absent:
        return container
    inside = [node for node in taken if node is not container and node.lies_in(container) and not node.is_absent]
    paths = [node.as_returned().path[len(container.path) :] for node in inside]
    rest = _without(container.value, [[level.key for level in path] for path in paths])
    if not any(map(is_head, tensors_in(rest, HEAD_TYPES))):
        raise SupervisionError(
            f"Nothing is left of head {container.label!r} once its excluded and separately matched parts are taken "
            "out. Remove its pattern from heads=."
        )
    return replace(container, value=rest)


def _without(container: Any, paths: list[list[str]]) -> Any:
    if not paths:
        return container
    items = items_of(container)
    if [] in paths or items is None:
        return DROP
    rest = [(key, _without(item, [path[1:] for path in paths if path[0] == str(key)])) for key, item in items]
    return DROP if all(item is DROP for _, item in rest) else rebuild(container, rest)
