"""Which head of training each head of eval mode stands for. No other file decides that.

================================  ==========================================================================
what came                         stands for
================================  ==========================================================================
named heads                       those of the same names
a bare tensor, or a list of one   the main head; so does a tensor in place of a container that held it
a list as long, or longer         the heads at the same positions
a shorter list                    the last heads if the main head is last, the first if it is first
a tensor under ``stack_dim``      one head or a stack, as training showed; before it, what the loss accepts
================================  ==========================================================================

Where the table gives no answer, or the shapes speak against a main head that nobody stated, a head is taken as it
came, and the other readings are offered for comparison.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from .._errors import NotYetKnown, SupervisionError, describe, listing
from .._nested import is_listed
from .._patterns import as_index, covered, matches
from .._traits import Traits
from .._tree import BARE, Level, Node, Path, name_of, unstack, walk
from ..scoring._entry import Entry
from ._layout import Layout
from ._plan import Request
from ._select import Selection, head_names, select

Keys = tuple[str, ...]

_NO_VALUE = Tensor()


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


class EvalNames:
    """One eval-mode output, read in the light of the last training step.

    Attributes:
        selection: The heads of each term. A node has the name and path of the head that it stands for.
        alone: The output is one tensor, which stands for the main head.
        lacks_places: A list or a container of training has come with fewer items, or as one tensor.
        is_passed_over: No term has a head, and none needs one.
    """

    def __init__(self, request: Request, layout: Layout, hints: Hints, *, scoring: bool) -> None:
        nodes, main, self._targets, self._warn = request.nodes, request.main, request.targets, request.warn
        self._terms, self._specs, self._main = request.terms, request.specs, main
        self._hints, self._scoring = hints, scoring
        self._layout = layout if len(layout.names) == len(request.terms) else Layout()
        self._came = self._with_wrapper(nodes)
        self._main_path = self._find_main()
        self.alone = self._is_alone()
        if not self._layout.names and not self.alone:
            self._assume_a_longer_list()
        self._index_training()
        self._other_readings = 0
        self.lacks_places = self.alone and len(self._layout.heads) > 1
        self.selection = self._read(None)
        is_empty = not any(self.selection.by_term)
        is_optional = all(spec.takes_losses or spec.teacher is not None for spec in self._specs)
        is_optional |= hints.returns_main and any(spec.takes_losses for spec in self._specs)  # a wrapped detector
        self.is_passed_over = is_empty and is_optional and not hints.needs_loss
        if is_empty and is_optional and hints.needs_loss:
            raise SupervisionError(
                f"There is no loss on the heads that came, {listing(head_names(self.selection.nodes))}: they hold no "
                "precomputed loss, and no teacher beside a student. Don't call the criterion on this output."
            )
        if is_empty and not is_optional and (scoring or not (self.alone or main)):
            raise (NotYetKnown if self.alone and main and self._main_path is None else SupervisionError)(
                f"No term scores any of the heads that came: {listing(head_names(self.selection.nodes))}. "
                "Widen a term's heads=, or set main= to the head that the network returns in eval mode."
            )

    def other_readings(self) -> Iterator[Selection]:
        """Each other way to read the output, where training shows that there are several."""
        return map(self._read, range(self._other_readings))

    def in_training(self, term: int) -> list[str]:
        """The names of a term's heads, if they are known."""
        return self._layout.names[term] if self._layout.names else []

    def absent(self) -> list[Node]:
        """The heads that training scored, losses aside, and that did not come."""
        by_term = zip(self._specs, self._layout.names, strict=False)
        missing = {name for spec, names in by_term if not spec.takes_losses for name in names}
        missing -= {node.name for node in self.selection.nodes if node.path}
        places = dict.fromkeys(path[:depth] for path, _ in self._layout.heads for depth in range(1, len(path) + 1))
        return [Node(_NO_VALUE, name_of(path), path) for path in places if name_of(path) in missing] if missing else []

    def is_stranger(self, entry: Entry) -> bool:
        """Whether a scored tensor stands for no head of training, or has other classes than that one."""
        node, shapes = entry.node, self._shapes
        if self.alone or not self._layout.ndims or not shapes or not isinstance(node.value, Tensor):
            return False
        if (shape := shapes.get(_keys(node.path))) is not None:
            traits = Traits(entry.term.loss)
            is_square = shape[:1] == shape[1:]  # (B, B)
            has_classes = (traits.takes_labels or traits.activation == "softmax") and not is_square
            return has_classes and shape[1:2] != node.value.shape[1:2]
        keys = _keys(node.path)
        place = next(keys[:depth] for depth in range(len(keys), -1, -1) if not depth or keys[:depth] in self._below)
        in_a_longer_list = any(level.listed for level in self._levels.get(place, {}).values()) and place != keys
        is_lone = len(shapes) == len(self.selection.heads()) == 1
        return not (
            place == keys
            or is_lone
            or node.name in self._layout.earlier
            or (in_a_longer_list and node.path[len(place)].listed)
        )

    @property
    def knows_training(self) -> bool:
        return bool(self._layout.heads) or self._main_path is not None

    @property
    def is_wrapped_output(self) -> bool:
        """Whether it is the one tensor that ``WithSideHeads`` puts first in training, as ``main``."""
        return self.alone and self._hints.returns_main

    # What training showed

    def _find_main(self) -> Path | None:
        """A checkpoint's layout may be from before ``main=`` was given or changed."""
        known, main = self._layout.main, self._main
        if main is None:
            return None if self._shapes_belie(known) else known
        if known is not None and (matches(main, known) or name_of(known) == main):
            return known
        places = {path[:depth] for path, _ in self._layout.heads for depth in range(1, len(path) + 1)}
        hits = [path for path in places if matches(main, path)]
        return hits[0] if len(hits) == 1 else None

    def _shapes_belie(self, default_main: Path | None) -> bool:
        """Whether all that came has the shapes of other heads, so that the finest was not the answer after all."""
        if self._targets.shape() != self._layout.target_shape:
            return False
        shapes = {path: tuple(shape[1:]) for path, shape in self._layout.heads}
        came = {tuple(node.value.shape[1:]) for node in self._came if isinstance(node.value, Tensor)}
        return default_main in shapes and shapes[default_main] not in came and came <= set(shapes.values())

    def _assume_a_longer_list(self) -> None:
        """Before training, a list of weights or of targets shows how many heads there are."""
        root = self._came[0].value
        if self._main not in ("0", "-1") or not is_listed(root) or len(self._came) != len(root) + 1:
            return
        if all(spec.stack_dim is None for spec in self._specs):
            counts = [len(spec.weights.listed(0.0) or ()) for spec in self._specs if spec.takes_all]
            counts += [self._targets.count_given(spec) for spec in self._specs]
            if (count := max(counts)) > len(root):
                paths = [(Level(str(i), i - count, True),) for i in range(count)]
                self._main_path = paths[int(self._main)]
                names = [list(map(name_of, paths)) if spec.takes_all else [] for spec in self._specs]
                self._layout = Layout(self._main_path, names, [], [(path, ()) for path in paths])

    def _index_training(self) -> None:
        self._shapes = {_keys(path): tuple(shape) for path, shape in self._layout.heads}
        self._levels: dict[Keys, dict[str, Level]] = defaultdict(dict)  # what each container held
        self._below: dict[Keys, list[tuple[Path, int]]] = defaultdict(list)  # each place's heads, with their ndim
        for path, shape in self._layout.heads or ([(self._main_path, ())] if self._main_path else ()):
            keys = _keys(path)
            for depth, level in enumerate(path):
                self._levels[keys[:depth]][level.key] = level
                self._below[keys[: depth + 1]].append((path, len(shape)))

    # The whole output

    def _with_wrapper(self, nodes: list[Node]) -> list[Node]:
        """``WithSideHeads`` returns the network's own output, which in training lies under ``main``."""
        root = nodes[0].value
        if isinstance(root, Tensor) or any(node.name == "main" for node in nodes[1:]):
            return nodes
        stated = (name for spec in self._specs for name in (*spec.weights.patterns, spec.teacher or ""))
        is_wrapped = any(name.startswith("main/") for name in (*self._known_names(), *stated))
        return walk({"main": root}) if is_wrapped else nodes

    def _known_names(self) -> list[str]:
        patterns = [pattern for spec in self._specs for pattern in (*spec.heads, *spec.exclude)]
        return [*patterns, self._main or "", *(name for names in self._layout.names for name in names)]

    def _is_alone(self) -> bool:
        root, stacking = self._came[0].value, [i for i, spec in enumerate(self._specs) if spec.stack_dim is not None]
        if isinstance(root, Tensor):
            stacking = [i for i in stacking if self._specs[i].teacher is None] or stacking
            return all(self._is_one_head(i, root) for i in stacking)
        has_main = self._main is not None or bool(self._main_path)
        is_one = is_listed(root) and len(root) == 1 and isinstance(root[0], Tensor)
        return is_one and has_main and not stacking and "." not in self._known_names()

    def _is_one_head(self, index: int, tensor: Tensor) -> bool:
        """Whether a bare tensor under ``stack_dim`` is one head as it stands, as DynUNet's is."""
        if self._layout.ndims:
            return tensor.ndim == self._layout.ndims[index]
        term, inputs = self._terms[index], self._hints.input_ndim
        as_one, as_stack = self._targets.readings_accepted(term, tensor)
        if as_one != as_stack:
            return as_one
        one = tensor.ndim <= inputs if inputs is not None else self._targets.has_size_of(term, tensor)
        if as_one and (inputs is None or 3 <= tensor.ndim < inputs):
            self._warn(
                f"Under stack_dim, a bare tensor of {tensor.ndim} axes could be one head or a stack, and is taken for "
                f"{'one head' if one else 'a stack'}. Run one training step first, or load the module's checkpoint."
            )
        return one

    def _read(self, guess: int | None) -> Selection:
        """``guess`` numbers the other readings: the training head for a tensor, the offset for a shorter list."""
        if self.alone:
            return self._read_alone(guess)

        def cut(node: Node, dim: int) -> list[Node] | None:
            if node.path is not BARE and any(n == node.value.ndim for _, n in self._below.get(_keys(node.path), ())):
                return None
            came = unstack(node.as_it_came(), dim)
            places = {part.path[:-1]: () if node.path is BARE else node.path for part in came[:1]}
            return self._stand_ins(came, places, guess)

        nodes = [self._came[0], *self._stand_ins(self._came[1:], {(): ()}, guess)]
        return select(nodes, self._specs, strict=False, cut=cut)

    def _read_alone(self, guess: int | None) -> Selection:
        came, path = self._came[-1], self._main_path
        if self._main is not None:
            path = (_assumed_path(self._main) if path is None else path) or BARE
        elif path is None and (heads := self._layout.heads):
            self._other_readings = len(heads)
            path = None if guess is None else heads[guess][0]
        path = path or came.path
        shown = came if self._main is None else Node(came.value, name_of(path), path)
        node = Node(came.value, name_of(path), path, came=shown, depth=0)
        # A lone head has no teacher, and is no loss unless it is a scalar.
        labelled = [s for s in self._specs if s.teacher is None and not (s.takes_losses and came.value.ndim)]
        if self._main is None and len(labelled) == 1 and (len(self._specs) == 1 or path is BARE):
            return Selection([node], [[node] * (spec in labelled) for spec in self._specs], set())
        named = self._main is not None or any("main" in spec.heads + spec.exclude for spec in self._specs)
        if self._scoring and path is BARE and not named and not all(spec.takes_all for spec in labelled):
            raise (SupervisionError if self._layout.names else NotYetKnown)(
                f"The network returned one bare tensor {describe(came.value)}, and the terms choose their heads by "
                "name. Say which head it is: DeepSupervisionLoss(..., main='<name>')."
            )

        def covers(pattern: str) -> bool:
            return pattern == self._main or bool(covered(pattern, [node]))

        scoring = [s for s in labelled if any(map(covers, s.heads)) and not any(map(covers, s.exclude))]
        return Selection([node], [[node] * (spec in scoring) for spec in self._specs], set())

    # Its parts

    def _stand_ins(self, nodes: list[Node], places: dict[Path, Path], guess: int | None) -> list[Node]:
        """``places`` leads from the path of each container that came to its path in training."""
        siblings: dict[Path, list[str]] = defaultdict(list)
        for node in nodes:
            siblings[node.path[:-1]].append(node.path[-1].key)
        result = []
        for node in nodes:
            parent = places[node.path[:-1]]
            path = places[node.path] = (*parent, self._level(parent, node.path[-1], siblings[node.path[:-1]], guess))
            if isinstance(node.value, Tensor) and node.stack is None:
                path = self._head_within(path, node.value, guess)
            result.append(Node(node.value, name_of(path), path, node.stack, came=node, depth=len(node.path)))
        return result

    def _level(self, parent: Path, level: Level, siblings: list[str], guess: int | None) -> Level:
        known = self._levels.get(_keys(parent), {})
        example = next(iter(known.values()), None)
        if example is None or example.listed != level.listed:
            return level
        if not level.listed:
            is_extra = bool(self._layout.heads) and any(key in known for key in siblings)
            return known.get(level.key, Level(level.key, 0, False) if is_extra else level)
        length, missing = example.length, example.length - level.length
        if missing <= 0:
            return level
        self.lacks_places, main = True, self._main_path or ()
        step = main[len(parent)] if len(main) > len(parent) and main[: len(parent)] == parent else None
        if step is not None and (step.from_end == -1 or step.key == "0"):
            offset = missing if step.from_end == -1 else 0
        else:
            self._other_readings = max(self._other_readings, missing + 1)
            if guess is None:
                return level
            offset = min(guess, missing)
        index = int(level.key) + offset
        return Level(str(index), index - length, True)

    def _head_within(self, path: Path, tensor: Tensor, guess: int | None) -> Path:
        """For a tensor that came in place of a container, the head inside that it stands for."""
        stacking = any(spec.stack_dim is not None for spec in self._specs)
        inside = [
            p for p, n in self._below.get(_keys(path), ()) if len(p) > len(path) and (n == tensor.ndim or not stacking)
        ]
        if self._main_path in inside:
            return self._main_path or path
        if len(inside) == 1:
            return inside[0]
        self._other_readings = max(self._other_readings, len(inside))
        return path if guess is None or not inside else inside[min(guess, len(inside) - 1)]


def _keys(path: Path) -> Keys:
    return tuple(level.key for level in path)


def _assumed_path(pattern: str) -> Path:
    """The path that a pattern spells out, as far as it tells."""
    indices = [] if pattern == "." else [(level, as_index(level)) for level in pattern.split("/")]
    return tuple(Level(level, min(index or 0, 0), index is not None) for level, index in indices)
