"""What trial runs on an example show about a network's taps."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._preserve import preserved
from ..._random_state import random_state_kept
from ...supervision._inputs import as_call, forward_of
from ...supervision._nested import map_tensors, tensors_in
from ...supervision._tree import gather
from ._channels import Channels, Grid
from ._taps import Tap, run_tapped

FIRST, LAST = "channels_first", "channels_last"

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Feature:
    """A tap's output on the example.

    Attributes:
        layout: ``None`` for a vector, and where nothing proves it.
        grid: The map that its tokens were flattened from.
        image: The size of the input that has as many axes as its map or grid.
    """

    value: Tensor
    layout: str | None
    grid: Grid | None = None
    image: tuple[int, ...] | None = None

    @property
    def size(self) -> tuple[int, ...]:
        """Its shape without batch and channels."""
        return tuple(self.value.shape[1:-1] if self.layout == LAST else self.value.shape[2:])


def example_call(model: nn.Module, example: Any) -> Call:
    """The arguments and keywords that an example stands for, with zeros for each shape."""
    like = next(model.parameters(), torch.empty(0))
    several = type(example) is tuple or (isinstance(example, Sequence) and all(map(_is_shape, example)))
    given = example if several and not _is_shape(example) else [example]
    inputs, named = as_call(forward_of(model), tuple(_filled(value, like) for value in given))
    return inputs, {key: _filled(value, like) for key, value in named.items()}


def _is_shape(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and all(isinstance(n, int) for n in value)


def _filled(value: Any, like: Tensor) -> Any:
    return torch.zeros(tuple(value), dtype=like.dtype, device=like.device) if _is_shape(value) else value


@contextmanager
def trial(model: nn.Module) -> Iterator[None]:
    """Run in eval mode, and leave no trace: some networks remember a size, as Swin does by shrinking its windows."""
    with preserved(model, weights=False), torch.inference_mode(False), torch.no_grad():
        model.eval()
        yield


def survey(
    model: nn.Module, taps: Sequence[Tap], call: Call, stated: Mapping[str, str]
) -> tuple[Any, dict[str, Feature]]:
    """The network's output and the taps' features."""
    channels, keys = Channels(), model.state_dict().keys()

    def keep(tap: Tap, value: Tensor) -> tuple[Tensor, dict[tuple[int, int], Grid]]:
        return value, dict(channels.grids)

    with trial(model), channels:
        output, seen = run_tapped(model, taps, *call, keep)
        has_grown = model.state_dict().keys() != keys
    if has_grown:
        _let_it_build(model, call)
    shapes = {tap: x.shape for tap, (x, _) in zip(taps, seen, strict=True) if x.ndim > 2 and tap.name not in stated}
    layouts = _by_resizing(model, shapes, call) | dict(stated)
    features = {}
    for tap, (value, grids) in zip(taps, seen, strict=True):
        followed = {1: FIRST, value.ndim - 1: LAST}.get(channels.axes.get(value, 0))
        feature = Feature(value, layouts.get(tap.name, followed) if value.ndim > 2 else None)
        grid = grids.get((len(value), feature.size[0])) if value.ndim == 3 else None
        image = image_size(call, len(grid.size if grid else feature.size))
        features[tap.name] = replace(feature, grid=grid, image=image)
    return output, features


def _let_it_build(model: nn.Module, call: Call) -> None:
    """Weights that a network makes in its first call must exist before the optimizer does."""
    modes = {module: module.training for module in model.modules()}
    with torch.no_grad(), random_state_kept():
        model.eval()(*call[0], **call[1])
    for module, training in modes.items():
        module.training = training


def _by_resizing(model: nn.Module, shapes: dict[Tap, torch.Size], call: Call) -> dict[str, str | None]:
    """Halves one axis of the input at a time. Where one end of a tap's shape changes, the other holds its channels.

    A larger input could run past a table of positions, which on a GPU is an error that can't be caught.
    """
    layouts: dict[str, str | None] = {}
    lead = next((tensor.shape for tensor in tensors_in(call) if tensor.ndim > 1), ())
    for axis in reversed(range(1, len(lead))):
        taps = [tap for tap in shapes if tap.name not in layouts]
        if not taps or lead[axis] < 2:
            continue
        try:
            inputs, named = map_tensors(partial(_halved, axis, lead[axis]), call)
            with trial(model), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _, others = run_tapped(model, taps, inputs, named, lambda _, value: value.shape)
        except Exception:  # the network takes one size only, or this axis holds the input's channels
            continue
        for tap, other in zip(taps, others, strict=True):
            if len(other) == len(shapes[tap]) and any(changed := [other[i] != shapes[tap][i] for i in (1, -1)]):
                layouts[tap.name] = None if all(changed) else LAST if changed[0] else FIRST
    return layouts


def _halved(axis: int, size: int, tensor: Tensor) -> Tensor:
    return tensor.narrow(axis, 0, size // 2).contiguous() if tensor.shape[axis : axis + 1] == (size,) else tensor


def image_size(call: Call, axes: int) -> tuple[int, ...] | None:
    """The size of the first input that is a batch of maps with that many axes."""
    maps = (x for x in tensors_in(call) if x.ndim == axes + 2)
    return next((tuple(x.shape[2:]) for x in maps), None) if axes else None


def main_output_of(output: Any) -> Tensor | None:
    """The output's first tensor, other than a loss that the network worked out itself."""
    return next((head for head in gather(output).values() if head.ndim), None)


def is_batch_first(feature: Tensor, output: Any) -> bool:
    """A detector's output is a list with a dict for each image."""
    main_output = main_output_of(output)
    if feature.ndim < 2 or main_output is None:
        return feature.ndim >= 2
    by_image = isinstance(output, list) and all(isinstance(item, Mapping) for item in output)
    return len(feature) == len(main_output) or (by_image and len(feature) == len(output))
