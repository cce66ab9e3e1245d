"""Deep supervision for a network that has none."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..supervision._errors import SupervisionError, describe
from ..supervision._tree import gather
from ._conv_head import conv_stages
from ._taps import check_names, has_channels_last, layer_widths, run_tapped


class WithSideHeads(nn.Module):
    """Puts a head on each named submodule of a network, with no change to the network.

    In training it returns ``{"main": <the network's output>, "<tap>": <its head's output>, ...}``. In eval mode it
    returns the network's own output, and no head runs.

    Args:
        model: Any network.
        taps: Names of submodules, as in ``model.named_modules()``. Each runs once and returns one tensor.
        out_channels: The heads' output channels, or classes.
        example_input: A batch, from which the taps' shapes are learned, or just its shape as a list. A tuple is
            unpacked into ``forward``.
        head: A factory ``(in_channels, out_channels) -> nn.Module``; its module gets the tap's output as it is.
            By default a 1×1 convolution where the network's output is dense, and else pooling and a linear layer.
        eval_heads: Return the heads in eval mode too.

    >>> net = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 2, 1))
    >>> outputs = WithSideHeads(net, ["1"], 2, [1, 3, 9, 9])(torch.zeros(4, 3, 9, 9))
    >>> {name: tuple(head.shape) for name, head in outputs.items()}
    {'main': (4, 2, 4, 4), '1': (4, 2, 4, 4)}
    """

    def __init__(
        self,
        model: nn.Module,
        taps: str | Sequence[str],
        out_channels: int,
        example_input: Any,
        head: Callable[[int, int], nn.Module] | str | None = None,
        eval_heads: bool = False,
        detach: bool = False,
    ) -> None:
        super().__init__()
        self._taps = [taps] if isinstance(taps, str) else [str(tap) for tap in taps]
        check_names(model, self._taps)
        self.model = model
        self.eval_heads = eval_heads
        self.heads = nn.ModuleDict()
        output, features, widths = self._try_out(example_input)
        self._detach = detach
        with torch.random.fork_rng([], enabled=detach):
            self._add_heads(output, features, widths, head, out_channels)

    def _add_heads(self, output: Tensor, features: list[Tensor], widths: Any, head: Any, out_channels: int) -> None:
        for tap, feature in zip(self._taps, features, strict=True):
            if feature.ndim < 2 or len(feature) != len(output):
                raise SupervisionError(
                    f"The tap {tap!r} returns {describe(feature)}, but the output is {describe(output)}. "
                    "Choose a submodule whose output has the batch axis first."
                )
            last = feature.ndim > 2 and has_channels_last(feature.shape, widths[tap])
            if head is None:
                made = _fitting_head(tap, feature, output, last, out_channels)
            elif head == "conv":
                first = feature.movedim(-1, 1) if last else feature
                stages, width = conv_stages(first.shape[1], first.shape[2:])
                made = nn.Sequential(*[_ChannelsFirst()] * last, *stages, _Mean(), nn.Linear(width, out_channels))
            else:
                made = head(feature.shape[-1 if last else 1], out_channels)
            self.heads[f"on_{tap.replace('.', '/')}"] = made.to(feature.device, feature.dtype)

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        if not (self.training or self.eval_heads):
            return self.model(*inputs, **named_inputs)
        output, features = run_tapped(self.model, self._taps, *inputs, **named_inputs)
        if self._detach:
            features = [feature.detach() for feature in features]
        return {"main": output} | {
            tap: head(x) for tap, head, x in zip(self._taps, self.heads.values(), features, strict=True)
        }

    def strip(self) -> nn.Module:
        """The plain network, with its trained weights."""
        return self.model

    def _try_out(self, example: Any) -> tuple[Tensor, list[Tensor], dict[str, list[tuple[int, bool]]]]:
        like = next(self.model.parameters(), torch.empty(0))
        modes = [(module, module.training) for module in self.model.modules()]
        try:
            self.model.eval()  # so that BatchNorm keeps its statistics
            with torch.no_grad(), torch.random.fork_rng([]), layer_widths(self.model, self._taps) as widths:
                output, features = run_tapped(self.model, self._taps, *_as_inputs(example, like))
        finally:
            for module, training in modes:
                module.training = training
        return next(iter(gather(output).values())), features, widths


def _as_inputs(example: Any, like: Tensor) -> tuple[Any, ...]:
    def is_shape(value: Any) -> bool:
        return isinstance(value, Sequence) and len(value) > 0 and all(isinstance(n, int) for n in value)

    several = type(example) is tuple or (isinstance(example, Sequence) and all(map(is_shape, example)))
    inputs = example if several and not is_shape(example) else [example]
    return tuple(like.new_zeros(tuple(value)) if is_shape(value) else value for value in inputs)


def _fitting_head(tap: str, feature: Tensor, output: Tensor, last: bool, out_channels: int) -> nn.Module:
    channels = feature.shape[-1 if last else 1]
    layout = [_ChannelsFirst()] if last else []
    if output.ndim <= 2:
        return nn.Sequential(*layout, _Mean(), nn.Linear(channels, out_channels))
    if feature.ndim != output.ndim or feature.ndim > 5:
        raise SupervisionError(
            f"The tap {tap!r} returns {describe(feature)}, which no 1×1 convolution turns into a map like the "
            f"output {describe(output)}. Choose another tap, or pass head=."
        )
    if last and feature.ndim == 3:  # a label for each token
        return nn.Linear(channels, out_channels)
    return nn.Sequential(*layout, (nn.Conv1d, nn.Conv2d, nn.Conv3d)[feature.ndim - 3](channels, out_channels, 1))


class _ChannelsFirst(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(-1, 1)


class _Mean(nn.Module):
    """Over all positions or tokens."""

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(2).mean(2) if x.ndim > 2 else x
