"""Every way to say how much each head counts."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

from ._errors import SupervisionError, listing
from ._patterns import as_index, covered, no_match
from ._tree import Node, resolution

Weight = float | Callable[[float], float]
# LightningCLI tries these in order, and would take anything for a callable.
WeightSpec = float | str | Mapping[Any, Weight] | Sequence[Any] | Callable[..., Any]


@dataclass(frozen=True)
class Anneal:
    """A weight that moves in a straight line from ``start`` to ``end``, which it reaches at the progress ``until``.

    >>> Anneal(1.0, 0.0)(0.25), Anneal(1.0, 0.0, until=0.5)(0.25), Anneal(1.0, 0.0, until=0.5)(0.75)
    (0.75, 0.5, 0.0)
    """

    start: float
    end: float
    until: float = 1.0

    def __post_init__(self) -> None:
        _number(self.start)
        _number(self.end)
        if not (isinstance(self.until, Real) and 0 < self.until <= 1):
            raise SupervisionError(f"until is a share of the run, above 0 and at most 1, but got {self.until!r}.")

    def __call__(self, progress: float) -> float:
        progress = min(max(progress / self.until, 0.0), 1.0)
        return self.start * (1 - progress) + self.end * progress


class SideWeights(NamedTuple):
    """The criterion's ``side_weight`` and ``side_share``."""

    factor: Weight
    share: Weight | None

    @property
    def move(self) -> bool:
        return callable(self.factor) or callable(self.share)


def _halving(nodes: Sequence[Node]) -> list[float]:
    sizes = [resolution(node) for node in nodes]
    levels = {size: level for level, size in enumerate(sorted(set(sizes), reverse=True))}
    return [0.5 ** levels[size] for size in sizes]


def _nnunet(nodes: Sequence[Node]) -> list[float]:
    if len(nodes) == 1:
        return [1.0]
    halves = [0.5**i for i in range(len(nodes) - 1)]
    total = sum(halves)
    return [half / total for half in halves] + [0.0]


PRESETS: dict[str, Callable[[Sequence[Node]], list[float]]] = {
    "equal": lambda nodes: [1.0] * len(nodes),
    "halving": _halving,
    "monai": lambda nodes: [max(0.5**i, 1 / 16) for i in range(len(nodes))],
    "nnunet": _nnunet,
}


def as_weight(weight: Any) -> Weight:
    """A checked number, or a callable of progress as it is."""
    return weight if callable(weight) else _number(weight)


def weight_at(weight: Weight, progress: float) -> float:
    return _number(weight(progress)) if callable(weight) else weight


def _number(weight: Any) -> float:
    value = weight.item() if hasattr(weight, "item") and not getattr(weight, "requires_grad", False) else weight
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise SupervisionError(
            f"A weight must be a finite number from 0 up, or a callable of progress, but got {weight!r}. "
            "For learned weights, use combine=."
        )
    return float(value)


class Weights:
    """A term's ``weights`` argument, checked once and then applied to the heads of each step."""

    def __init__(self, spec: WeightSpec) -> None:
        self.preset = spec if isinstance(spec, str) else None
        self._of_names: Callable[..., Any] | None = None
        self._listed: dict[tuple[int, ...], Weight] | None = None
        self._by_pattern: dict[str, Weight] = {}
        self._shared: Weight = 1.0
        if isinstance(spec, str):
            if spec not in PRESETS:
                raise SupervisionError(f"Unknown weights {spec!r}. The presets are {listing(PRESETS)}.")
        elif isinstance(spec, Mapping):
            self._by_pattern = {str(pattern): as_weight(weight) for pattern, weight in spec.items()}
        elif _is_list(spec):
            self._listed = _flatten(spec)
        elif _takes_heads(spec):
            self._of_names = spec  # type: ignore[assignment]
        else:
            self._shared = as_weight(spec)
        given = [self._shared, *self._by_pattern.values(), *(self._listed or {}).values()]
        self.anneals = any(map(callable, given))

    def of(self, nodes: Sequence[Node], progress: float, *, strict: bool) -> list[float]:
        """The weight of each head. ``strict`` refuses a pattern that matches none."""
        if self.preset is not None:
            return PRESETS[self.preset](nodes)
        if self._by_pattern:
            return self._by_patterns(nodes, progress, strict)
        listed = self._listed
        if self._of_names is not None:
            returned = self._of_names(heads=[node.name for node in nodes])
            listed = _flatten(returned if _is_list(returned) else [returned])
        if listed is None:
            return [weight_at(self._shared, progress)] * len(nodes)
        _check_layout(list(listed), nodes)
        return [weight_at(weight, progress) for weight in listed.values()]

    @property
    def are_fixed(self) -> bool:
        """Whether the same heads always get the same weights."""
        return not self.anneals and not self.is_callable

    @property
    def is_callable(self) -> bool:
        """Whether they come from a callable of the heads' names."""
        return self._of_names is not None

    @property
    def patterns(self) -> list[str]:
        return list(self._by_pattern)

    def is_one(self, pattern: str) -> bool:
        """Whether the pattern's heads weigh what those without a pattern do."""
        return self._by_pattern[pattern] == 1

    def listed(self, progress: float) -> list[float] | None:
        """The flattened list, if the weights were given as one."""
        return None if self._listed is None else [weight_at(weight, progress) for weight in self._listed.values()]

    def position_of(self, pattern: str) -> int | None:
        """Where in the flattened list the head lies that a pattern of indices names, if that can be told."""
        places = list(self._listed or {})
        indices = [as_index(level) for level in pattern.split("/")]
        if set(indices) in ({0}, {-1}):
            return indices[0]
        inside = places
        for depth, index in enumerate(indices):
            length = max((place[depth] + 1 for place in inside if len(place) > depth), default=0)
            if index is None or not -length <= index < length:
                return None
            inside = [place for place in inside if place[depth] == index % length]
        return places.index(inside[0]) if len(inside) == 1 else None

    def _by_patterns(self, nodes: Sequence[Node], progress: float, strict: bool) -> list[float]:
        weights = [1.0] * len(nodes)
        for pattern, weight in self._by_pattern.items():
            hits = covered(pattern, nodes)
            if not hits and strict:
                raise no_match("weights", pattern, (node.name for node in nodes))
            value = weight_at(weight, progress)
            for i in hits:
                weights[i] *= value
        return weights


def _is_list(value: Any) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str)) or getattr(value, "ndim", 0) > 0


def _takes_heads(spec: Any) -> bool:
    try:
        return "heads" in inspect.signature(spec).parameters
    except (TypeError, ValueError):
        return False


def _flatten(weights: Any, place: tuple[int, ...] = ()) -> dict[tuple[int, ...], Weight]:
    if not _is_list(weights):
        return {place: as_weight(weights)}
    return {at: weight for i, item in enumerate(weights) for at, weight in _flatten(item, (*place, i)).items()}


def _check_layout(places: list[tuple[int, ...]], nodes: Sequence[Node]) -> None:
    if len(places) != len(nodes):
        raise SupervisionError(
            f"Got {len(places)} weights for {len(nodes)} heads ({listing(node.name for node in nodes)}). "
            "Give one weight per head, or a dict of patterns."
        )
    if max(map(len, places)) > 1 and _branching(places) != _branching([node.path for node in nodes]):
        raise SupervisionError(
            f"The weights are nested differently from the heads ({listing(node.name for node in nodes)}). "
            "Nest them like the outputs, or give a flat list."
        )


def _branching(paths: Sequence[tuple[Any, ...]]) -> list[int]:
    """The shape of a tree: how deep each leaf parts from the one before, counted from the first fork."""
    forks = [
        next((depth for depth, (a, b) in enumerate(zip(before, path, strict=False)) if a != b), len(before))
        for before, path in pairwise(paths)
    ]
    first = min(forks, default=0)
    return [fork - first for fork in forks]
