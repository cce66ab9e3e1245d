"""``rescale="given"``: the target that stands where a head does in the outputs."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._errors import NotYetKnown, SupervisionError, describe, listing
from .._nested import is_listed, items_of
from .._tree import BARE, Level, Node


def given_for(node: Node, targets: Any, stack_dim: int | None, *, training: bool) -> Any:
    """The head's own target. In eval mode the targets may be laid out like its heads, or like those of training."""
    returned = node.as_returned().path[: node.depth]
    path, target = node.path, targets
    if path is BARE and node.stack is None:
        returned = ()
    if not returned and path and not path[0].listed and is_listed(targets) and (len(targets) == 1 or not training):
        return _of_its_size(node, targets)
    for depth, level in enumerate(path):
        is_last, is_lacking = depth == len(path) - 1, depth >= len(returned)
        if isinstance(target, Tensor):
            if is_last and node.stack is not None:
                target = target.unbind(node.stack[0])
            elif is_last and is_lacking and stack_dim is not None and target.ndim > node.value.ndim:
                target = target.unbind(stack_dim)
                if not level.listed:
                    return _of_its_size(node, target)
            elif is_lacking:
                return target
        if not level.listed or items_of(target) is None or isinstance(target, Mapping):
            target = _by_key(target, level.key, "main" if is_lacking else returned[depth].key)
        elif len(target) == (1 if is_lacking else returned[depth].length) and not training:
            target = target[0 if is_lacking else int(returned[depth].key)]
        else:
            target = _by_position(node, target, level, training)
    return target


def _by_key(targets: Any, *keys: str) -> Any:
    items = {str(key): item for key, item in items_of(targets) or ()}
    for key in keys:
        if key in items:
            return items[key]
    found = f"the keys {listing(items)}" if items else describe(targets)
    raise SupervisionError(
        f"rescale='given' needs targets in the structure of the outputs, but in place of {keys[0]!r} "
        f"they have {found}. Give one target per head, or choose a mode that rescales one target."
    )


def _by_position(node: Node, targets: Any, level: Level, training: bool) -> Any:
    index, items = int(level.key), [item for _, item in items_of(targets) or ()]
    is_stated = index < 0 or level.from_end == 0  # by main=, before training
    if (is_stated and -len(items) <= index < len(items)) or len(items) == level.length:
        return items[index]
    if training or len(items) < level.length:
        raise SupervisionError(
            f"rescale='given' needs one target per head, but there are {level.length} heads and "
            f"{len(items)} targets. Make the loader and the network agree on the number of scales."
        )
    return _of_its_size(node, items)


def _of_its_size(node: Node, targets: Any) -> Any:
    size = getattr(node.value, "shape", ())[2:]
    fitting = [t for t in targets if len(targets) == 1 or not size or getattr(t, "shape", ())[-len(size) :] == size]
    if len(fitting) != 1:
        raise NotYetKnown(
            "eval mode has more targets than heads, and their sizes don't show which is this head's. Say with "
            "main= which end of the list the network returns, or give only the targets of those heads."
        )
    return fitting[0]
