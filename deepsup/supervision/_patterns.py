"""Patterns that choose heads: ``*`` within a level, ``**`` all below, ``-1`` the last, ``.`` the whole."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ._errors import SupervisionError, listing
from ._tree import Node, Path

Patterns = str | int | Sequence[str | int]

EVERYTHING = frozenset({"**", "*", "."})


def as_patterns(patterns: Patterns, argument: str) -> tuple[str, ...]:
    """One pattern or several, as text. YAML turns ``-1`` into a number."""
    many = patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    for pattern in many:
        if isinstance(pattern, bool) or not isinstance(pattern, str | int) or pattern == "":
            raise SupervisionError(f"{argument} takes patterns such as 'aux/*' or '-1', but got {pattern!r}.")
    return tuple(map(str, many))


def as_index(level: str) -> int | None:
    return int(level) if re.fullmatch(r"-?[0-9]+", level) else None


def find(pattern: str, nodes: Sequence[Node]) -> list[Node]:
    """The heads and containers that ``pattern`` stops at."""
    if pattern == ".":
        return list(nodes[:1])
    if pattern == "**":
        return [node for node in nodes if node.is_leaf]
    found = [node for node in nodes if matches(pattern, node.path)]
    if pattern.endswith("/**"):
        return [node for node in found if node.is_leaf]
    if len(found) > 1 and "*" not in pattern:  # a key that reads "-1" goes before the last item
        return [node for node in found if node.name == pattern] or found
    return found or (list(nodes[:1]) if nodes and pattern == nodes[0].name else [])


def covered(pattern: str, heads: Sequence[Node]) -> list[int]:
    """The positions of the scored heads that ``pattern`` matches, or that lie in an unscored container that it does."""
    direct = [head for head in heads if head.name == pattern] or [h for h in heads if matches(pattern, h.path)]
    wholes = [head for head in direct if not head.is_leaf]
    below = "**" if pattern == "." else f"{pattern}/**"
    chosen = set(direct)
    for head in heads:
        if head.path and matches(below, head.path[:-1]) and not any(map(head.lies_in, wholes)):
            chosen.add(head)
    return [i for i, head in enumerate(heads) if head in chosen]


def no_match(argument: str, pattern: str, names: Iterable[str]) -> SupervisionError:
    return SupervisionError(
        f"The pattern {pattern!r} in {argument} matches nothing. The heads are: {listing(names)}. "
        "Use one of these names, '*' within a level, or '**' for all below."
    )


@lru_cache(maxsize=1 << 16)
def matches(pattern: str, path: Path) -> bool:
    """Whether ``pattern`` describes exactly this path."""
    if pattern == ".":
        return not path
    # A key with a slash in it counts as the levels that its name shows.
    levels = [(text, from_end) for key, from_end, _ in path for text in key.split("/")]
    reached = {0}
    for part in pattern.split("/"):
        if part == "**":
            reached = set(range(min(reached), len(levels) + 1))
        else:
            reached = {i + 1 for i in reached if i < len(levels) and _fits(part, *levels[i])}
        if not reached:
            return False
    return len(levels) in reached


def _fits(part: str, text: str, from_end: int) -> bool:
    if from_end and part == str(from_end):
        return True
    return re.fullmatch(".*".join(map(re.escape, part.split("*"))), text, re.DOTALL) is not None
