"""Eval mode before any training step: outputs are taken as they come, unless a training step could show otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .._errors import NotYetKnown, describe, listing
from .._nested import computed, is_list_of_one, is_listed
from .._patterns import EVERYTHING, as_index, covered
from .._term import TermSpec
from .._tree import BARE, Level, Node, name_of, walk
from ._plan import Request
from ._select import Selection, names_a_side_head, select

_FIX = (
    "Name the head that the network returns in eval mode with main=, counting from the same end as the other "
    "arguments. Or run one training step first, or load the module's checkpoint."
)


@dataclass(frozen=True)
class Hints:
    """What a module knows, and a bare criterion doesn't.

    Attributes:
        input_ndim: The most axes that an input of the network has.
        returns_main: The output is that of the network inside ``WithSideHeads``, which training calls ``main``.
        needs_loss: If not, terms with a teacher or with precomputed losses may all be passed over.
    """

    input_ndim: int | None = None
    returns_main: bool = False
    needs_loss: bool = True


class UntrainedOutput:
    """An eval-mode output, and the heads of each term in it.

    Attributes:
        lone: The main head, if the output is that alone.
    """

    def __init__(self, request: Request, hints: Hints) -> None:
        self._request, self._hints = request, hints
        self.lone = self._lone_head()
        if self.lone is None:
            self.selection = select(self._nodes(), request.specs, strict=False)
        else:
            by_term = [[self.lone] * self._scores(spec, self.lone) for spec in request.specs]
            self.selection = Selection([self.lone], by_term)

    def refuse_unsure_patterns(self) -> None:
        """A pattern that matches nothing may mean a head that is absent, or one under another name."""
        main, lone, nodes = self._request.main, self.lone, self.selection.nodes
        if lone is not None and self._hints.returns_main:
            return

        def is_unsure(pattern: str, others: Sequence[str]) -> bool:
            if pattern in EVERYTHING or names_a_side_head(pattern) or covered(pattern, nodes):
                return False
            if main is not None:
                return _may_be_the_same(pattern, main)
            is_position = as_index(pattern.partition("/")[0]) is not None
            return "main" not in others if lone is not None else is_position and is_listed(nodes[0].value)

        for spec in self._request.specs:
            chosen = (*spec.heads, *spec.exclude) if lone is None or self._names_count(spec) else ()
            weighed = spec.weights.patterns
            unsure = [pattern for pattern in chosen if is_unsure(pattern, chosen)]
            unsure += [each for each in weighed if is_unsure(each, weighed) and not spec.weights.is_one(each)]
            if unsure:
                raise NotYetKnown(f"It is not known whether {listing(unsure)} means a returned head. {_FIX}")

    def weights(self, spec: TermSpec, heads: list[Node], progress: float) -> list[float]:
        listed = spec.weights.listed(progress)
        if listed is None or len(listed) == len(heads):
            return spec.weights.of(heads, progress, strict=False)
        if len(set(listed)) == 1 and len(heads) < len(listed):
            return listed[: len(heads)]
        main = "0" if self._hints.returns_main else self._request.main
        if self.lone is not None and main and spec.takes_all and (place := spec.weights.position_of(main)) is not None:
            return [listed[place]]
        raise NotYetKnown(
            f"Got {len(listed)} weights for {len(heads)} heads ({listing(node.label for node in heads)}) in eval mode, "
            "and no training step has shown their places in the list. Give weights= as a dict by name, or where "
            "training returns a list, give main= as the lone head's position. Or run one training step first, or "
            "load the module's checkpoint."
        )

    def _nodes(self) -> list[Node]:
        """The output's nodes; under ``main`` if the patterns show that training has a ``WithSideHeads`` around it."""
        nodes, specs, main = self._request.nodes, self._request.specs, self._request.main
        patterns = [p for s in specs for p in (*s.heads, *s.exclude, *s.weights.patterns, s.teacher or "", main or "")]
        is_wrapped = any(p.startswith("main/") for p in patterns) and all(node.name != "main" for node in nodes[1:])
        return walk({"main": nodes[0].value}) if is_wrapped and nodes[0].path is not BARE else nodes

    def _lone_head(self) -> Node | None:
        nodes, specs, main = self._request.nodes, self._request.specs, self._request.main
        returned, root = nodes[-1], nodes[0].value
        stacking = [index for index, spec in enumerate(specs) if spec.stack_dim is not None]
        if nodes[0].is_leaf:
            stacking = [index for index in stacking if specs[index].teacher is None] or stacking
            if not all(self._is_one_head(index, computed(root)) for index in stacking):
                return None
        elif stacking or not main or any("." in spec.heads for spec in specs) or not is_list_of_one(root):
            return None
        if main in (None, "."):
            return returned
        indices = [(key, as_index(key)) for key in str(main).split("/")]
        path = tuple(Level(key, min(index or 0, 0), index is not None) for key, index in indices)
        return Node(returned.value, name_of(path), path, depth=0)

    def _is_one_head(self, index: int, tensor: Tensor) -> bool:
        """Whether a bare tensor under ``stack_dim`` is one head as it stands, as DynUNet's is."""
        as_one, as_stack = self._request.targets.readings_accepted(self._request.terms[index], tensor)
        inputs = self._hints.input_ndim
        if as_one != as_stack or not as_one:
            return as_one
        if inputs is None or 3 <= tensor.ndim < inputs:
            raise NotYetKnown(
                f"Under stack_dim, the bare tensor {describe(tensor)} could be one head or a stack. "
                "Run one training step first, or load the module's checkpoint."
            )
        return tensor.ndim <= inputs

    def _scores(self, spec: TermSpec, lone: Node) -> bool:
        def covers(pattern: str) -> bool:
            return pattern == self._request.main or bool(covered(pattern, [lone]))

        if not self._names_count(spec):
            return self._can_score(spec)
        return any(map(covers, spec.heads)) and not any(map(covers, spec.exclude))

    def _can_score(self, spec: TermSpec) -> bool:
        """A lone head has no teacher, and is no precomputed loss unless it is a scalar."""
        return spec.teacher is None and not (spec.takes_losses and self._request.nodes[-1].value.ndim)

    def _names_count(self, spec: TermSpec) -> bool:
        """The only term that can score a lone head does so, whatever it calls it."""
        is_only = self._request.main is None and sum(map(self._can_score, self._request.specs)) == 1
        return self._can_score(spec) and not is_only


def _may_be_the_same(pattern: str, main: str) -> bool:
    """Head '-1' may be head '3', or 'fuse'; it can't be head '-2'."""
    for ours, theirs in zip(pattern.split("/"), main.split("/"), strict=False):
        if ours != theirs and "*" not in ours:
            return ((as_index(ours) or 0) < 0) != ((as_index(theirs) or 0) < 0)
    return False
