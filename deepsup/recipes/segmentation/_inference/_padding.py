"""Inputs of sizes that a network can't take are padded, and its maps cropped back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepsup import SupervisionError
from deepsup.recipes._data.files._folders import tell
from deepsup.recipes.segmentation._inference._outputs import Undefined, map_items

_DIVISORS = (8, 16, 32, 64, 128)


class Padding:
    """Pads to multiples of ``divisor``. Without one, it tries the input as it is, and then ever larger multiples.

    The trials go in one order for every input, so that no result depends on the cases before it.
    """

    def __init__(self, divisor: int | None) -> None:
        self._divisor = divisor
        self._taken: dict[tuple[int, ...], tuple[int, ...]] = {}

    def run(self, network: Callable[..., Any], inputs: tuple[Any, ...], dims: int, window: Sequence[int] | None) -> Any:
        """The network's outputs for inputs of any size. On an axis where a ``window`` slides, it sees only its side."""
        images = inputs[0] if len(inputs) == 1 else None
        if not isinstance(images, Tensor) or images.ndim != dims + 2:
            if self._divisor is not None:
                raise SupervisionError("module.size_divisor pads one input (B, C, *S). For others, override infer.")
            return network(*inputs)
        size = tuple(images.shape[2:])
        if self._divisor is not None or size in self._taken:
            return _padded(network, images, self._taken.get(size) or _rounded(size, self._divisor or 1, window))
        faults: list[Exception] = []
        whole = tuple(map(max, size, window)) if window else size
        for trial in dict.fromkeys([size, *(_rounded(size, divisor, window) for divisor in _DIVISORS), whole]):
            try:
                outputs = _padded(network, images, trial)
            except (torch.OutOfMemoryError, SupervisionError):
                raise
            except (RuntimeError, ValueError, AssertionError) as error:
                faults.append(error if not faults else error.with_traceback(None))
                continue
            if faults and not self._taken:
                tell(
                    f"The network can't take the size {size}, so that is padded to {trial}, and the outputs are "
                    "cropped back. module.size_divisor saves the trials."
                )
            if faults:
                self._taken[size] = trial
            faults.clear()
            return outputs
        raise faults[0]


def _rounded(size: tuple[int, ...], divisor: int, window: Sequence[int] | None) -> tuple[int, ...]:
    rounded = tuple(math.ceil(side / divisor) * divisor for side in size)
    return tuple(map(max, size, map(min, rounded, window))) if window else rounded


def _padded(network: Callable[[Tensor], Any], images: Tensor, size: tuple[int, ...]) -> Any:
    own = images.shape[2:]
    if own == size:
        return network(images)

    def cropped(_: object, value: Any) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, Undefined) or value.ndim < images.ndim:
            return value
        sides = zip(value.shape[-len(size) :], own, size, strict=True)
        for axis, (side, old, new) in enumerate(sides, -len(size)):
            value = value.narrow(axis, 0, math.ceil(side * old / new))
        return value

    missing = [end for old, new in zip(own[::-1], size[::-1], strict=True) for end in (0, new - old)]
    return map_items(cropped, network(F.pad(images, missing)))
