"""Inference on an input that is too large to take in one piece."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepsup import SupervisionError, rescale
from deepsup.recipes.segmentation._blending import Blend, collector_for
from deepsup.recipes.segmentation._outputs import Address, items_by_path, map_items, name_of
from deepsup.recipes.segmentation._tiling import Sides, Window, box_of, common_steps, fits, scale_of, tile

_WINDOWS_AT_ONCE = 4
# On a CPU, torch convolves a batch of one small volume by a route that is far slower and takes more memory.
_FEWEST_ON_CPU = 2
# A network's activations are several times its logits, so a lean pass covers at most this share of the input.
_LEAN_SHARE = 1 / 32


def needs_windows(inputs: Sequence[Any], window: Sequence[int]) -> bool:
    """Whether the input is larger than the window. Raises if windows can't cover it."""
    images = inputs[0]
    if not isinstance(images, Tensor) or images.ndim != len(window) + 2:
        found = f"the shape {tuple(images.shape)}" if isinstance(images, Tensor) else f"a {type(images).__name__}"
        raise SupervisionError(
            f"module.window={list(window)} slides over a tensor (B, C, *S) with {len(window)} spatial axes, but got "
            f"{found}. Correct module.spatial_dims and module.window, or set module.window=null."
        )
    is_larger = any(length > side for length, side in zip(images.shape[2:], window, strict=True))
    if is_larger and len(inputs) > 1:
        raise SupervisionError(
            f"module.window slides over one input, but the network is given {len(inputs)}. Join them as channels "
            "of one tensor, override infer, or set module.window=null."
        )
    return is_larger and len(images) > 0


def slide(network: Callable[[Tensor], Any], images: Tensor, window: Sequence[int], *, lean: bool = False) -> Any:
    """What ``network(images)`` returns, each map blended at its own size from windows that overlap by half.

    Args:
        images: ``(B, C, *S)``.
        lean: Take fewer windows at once where four would be a large part of the input.
    """
    size = tuple(images.shape[2:])
    sides = tuple(map(min, zip(window, size, strict=True)))
    share = int(_LEAN_SHARE * len(images) * math.prod(size) / math.prod(sides))
    at_once = min(max(share, _FEWEST_ON_CPU if images.is_cpu else 1), _WINDOWS_AT_ONCE) if lean else _WINDOWS_AT_ONCE
    windows = tile(len(images), size, sides)

    first = windows[:at_once]
    outputs = network(_cut(images, first))
    ready = [(first, items_by_path(outputs))]
    stacks = _stacked_first(network, images, *ready[0])
    layout = map_items(
        lambda path, value: collector_for(path, value, len(first), images, sides, int(path in stacks)), outputs
    )
    collectors = items_by_path(layout)
    blends = {path: each for path, each in collectors.items() if isinstance(each, Blend)}
    del outputs

    # A window that starts between a coarse head's pixels can't be added to it, so those heads get their own.
    for steps, heads in _by_steps(blends, sides).items():
        own = tile(len(images), size, sides, steps)
        if own[-1].sides != sides:
            is_small = math.prod(own[-1].sides) <= _WINDOWS_AT_ONCE * math.prod(sides)
            if (corner := _try_longer(network, images, own[-1], blends) if is_small else None) is None:
                own = tile(len(images), size, sides, steps, pad=True)
            else:
                ready.append(([own[-1]], corner))
            del corner
        for blend in heads.values():
            blend.windows = set(own)

    def add(group: list[Window], values: dict[Address, Any]) -> None:
        if odd := values.keys() ^ collectors.keys():
            raise SupervisionError(
                f"The network's {min(map(name_of, odd))} comes in some windows only. Return the same outputs for "
                "every input, or set module.window=null."
            )
        for path, collector in collectors.items():
            collector.add(values[path], group)

    wanted = set().union(*(blend.windows for blend in blends.values())) or set(windows)
    while ready:
        wanted.difference_update(ready[-1][0])
        add(*ready.pop())
    for group in _groups(sorted(wanted), at_once * math.prod(sides)):
        add(group, items_by_path(network(_cut(images, group))))
    return map_items(lambda _, collector: collector.result(), layout)


def enlarged(head: Tensor, size: Sequence[int], window: Sequence[int] | None) -> Tensor:
    """A head at the input's size. Where windows slid, each of its pixels covers one stride, whatever is left."""
    covered = list(size)
    for axis, side in enumerate(window or (), -len(size)):
        own, length = head.shape[axis], size[axis]
        stride = max(round(1 / scale_of(own, length)), 1)
        if length > side and fits(own, length, Fraction(1, stride)):
            covered[axis] = own * stride
    head = rescale(head, covered, "linear")
    for axis in range(-len(size), 0):
        if covered[axis] != size[axis]:
            head = head.index_select(axis, torch.arange(size[axis], device=head.device).clamp_max(covered[axis] - 1))
    return head


def _stacked_first(
    network: Callable[[Tensor], Any], images: Tensor, group: list[Window], values: dict[Address, Any]
) -> set[Address]:
    """The stacks ``(heads, B, C, *S)``. Where heads and windows are as many, another number of windows tells."""
    count = len(group)
    lengths = {
        path: len(value)
        for path, value in values.items()
        if isinstance(value, Tensor) and value.ndim == images.ndim + 1 and value.shape[1] == count
    }
    if count not in lengths.values():
        return set(lengths)
    again = items_by_path(network(_cut(images, group * 2 if count == 1 else group[:1])))
    return {path for path, length in lengths.items() if len(again.get(path, ())) == length}


def _by_steps(blends: dict[Address, Blend], window: Sides) -> dict[Sides, dict[Address, Blend]]:
    """The heads by the steps of their windows. Coarse heads share theirs, unless that would leave gaps."""
    own = {path: common_steps([blend.scales]) for path, blend in blends.items()}
    shared = common_steps([blend.scales for blend in blends.values()])
    groups: dict[Sides, dict[Address, Blend]] = defaultdict(dict)
    for path, steps in own.items():
        shares = max(steps) > 1 and all(step <= side for step, side in zip(shared, window, strict=True))
        groups[shared if shares else steps][path] = blends[path]
    return groups


def _try_longer(
    network: Callable[[Tensor], Any], images: Tensor, window: Window, heads: dict[Address, Blend]
) -> dict[Address, Any] | None:
    """The outputs for a longer window, which show how the network rounds an odd side; ``None`` if it takes none."""
    try:
        values = items_by_path(network(_cut(images, [window])))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # skip connections that don't fit, or a fixed input size
        return None
    return values if all(blend.accepts(values.get(path), [window]) for path, blend in heads.items()) else None


def _groups(windows: Iterable[Window], pixels: int) -> Iterator[list[Window]]:
    """Batches of windows of one size with about so many pixels, evened out so that none is left over alone."""
    by_sides = defaultdict(list)
    for window in windows:
        by_sides[window.sides].append(window)
    for sides, alike in by_sides.items():
        count = max(round(pixels / math.prod(sides)), 1)
        parts = len(alike) if count == 1 else max(min(math.ceil(len(alike) / count), len(alike) // 2), 1)
        yield from (alike[i * len(alike) // parts : (i + 1) * len(alike) // parts] for i in range(parts))


def _cut(images: Tensor, windows: Sequence[Window]) -> Tensor:
    patches = []
    for sample, start, sides in windows:
        patch = box_of(images.as_subclass(Tensor)[sample : sample + 1], start, sides)
        missing = [side - found for side, found in zip(sides, patch.shape[2:], strict=True)]
        if any(missing):
            patch = F.pad(patch, [end for count in reversed(missing) for end in (0, count)], mode="replicate")
        patches.append(patch)
    return torch.cat(patches)
