"""Following the channel axis through a forward pass.

A layer's class doesn't tell where its channels lie: Hugging Face's ``Conv1D`` is a linear layer, and timm's
``LayerNorm2d`` works on channels-first maps. The operations that it runs do.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..._torch_private import is_view
from ...supervision._nested import tensors_in

_CONVOLUTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
_LAYERS = dict.fromkeys(_CONVOLUTIONS, 1) | dict.fromkeys(
    ("linear", "addmm", "embedding", "lstm", "gru", "rnn_tanh", "rnn_relu"), -1
)
_NORMS = {"batch_norm": 1, "group_norm": 1, "instance_norm": 1, "layer_norm": -1, "rms_norm": -1}
_JOINS = ("cat", "concat", "concatenate")


class Grid(NamedTuple):
    """The map that tokens were flattened from, and the number of other tokens before it."""

    size: tuple[int, ...]
    start: int


class Channels(TorchFunctionMode):
    """While it is entered, notes the axis that layers wrote or read in each tensor, and where later steps move it."""

    def __init__(self) -> None:
        super().__init__()
        self.axes = WeakTensorKeyDictionary()
        self.grids: dict[tuple[int, int], Grid] = {}  # by samples and tokens, so that Swin's windows are no match

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, inputs, outputs = getattr(func, "__name__", ""), _features((args, kwargs)), _features(result)
        if not outputs:
            return result
        if inputs and (side := _LAYERS.get(name) or _NORMS.get(name)):
            self.axes.setdefault(inputs[0], side % inputs[0].ndim)
        for output in outputs:
            if name in _LAYERS:
                self._note(output, _LAYERS[name] % output.ndim)
            elif output not in self.axes:
                moved = (_follow(x, self.axes[x], output, name in _JOINS) for x in inputs if x in self.axes)
                self._note(output, next(filter(None, moved), None))
        if name in _JOINS and outputs[0].ndim == 3:
            self._join([piece.shape[1] for piece in inputs], *outputs[0].shape[:2])
        return result

    def _note(self, tensor: Tensor, axis: int | None) -> None:
        if axis is not None:
            self.axes[tensor] = axis
            if tensor.ndim in (4, 5) and axis in (1, tensor.ndim - 1):
                size = tuple(side for index, side in enumerate(tensor.shape) if index not in (0, axis))
                if min(size) > 1 or axis == 1:  # not attention's (B, 1, T, C)
                    self.grids.setdefault((len(tensor), math.prod(size)), Grid(size, 0))

    def _join(self, pieces: list[int], samples: int, tokens: int) -> None:
        """Class and register tokens are joined to a grid's, on either side."""
        if sum(pieces) == tokens and (grid := self.grids.get((samples, max(pieces)))):
            self.grids[samples, tokens] = Grid(grid.size, grid.start + sum(pieces[: pieces.index(max(pieces))]))


def _features(value: Any) -> list[Tensor]:
    return [x for x in tensors_in(value) if x.ndim > 1 and x.is_floating_point() and not x.is_nested]


def _follow(source: Tensor, axis: int, result: Tensor, is_join: bool) -> int | None:
    """Where an axis of an operation's input lies in its result. In a view, it has kept its size and its stride."""
    fits = [index for index in range(1, result.ndim) if result.shape[index] == source.shape[axis]]
    if is_view(result):
        if result.stride() == source.stride():  # a slice, perhaps of the channels
            return axis
        fits = [index for index in fits if result.stride(index) == source.stride(axis)]
    elif result.ndim == source.ndim:
        return axis if is_join or axis in fits else None
    return fits[0] if len(fits) == 1 else None
