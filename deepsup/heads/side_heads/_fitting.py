"""The head that fits a tap, and how the tap's output is handed to it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch_private import assert_on_device
from ...supervision._errors import SupervisionError, describe
from ._channels import Grid
from ._conv_head import conv_stages
from ._survey import FIRST, LAST, Call, Feature, image_size


class TokenPool(NamedTuple):
    """Pools a sequence down to one position. ``pool`` is ``None`` for a head that can't leave padding out."""

    tap: str
    axis: int
    pool: str | None

    def read(self, x: Tensor, call: Call, mask: Any) -> Tensor:
        fits = isinstance(mask, Tensor) and mask.shape == (x.shape[0], x.shape[self.axis]) and self.pool is not None
        if isinstance(mask, Tensor) and not fits:
            self._refuse_padding(x, mask)
        if not fits:
            return x if self.pool in (None, "mean") else x.narrow(self.axis, -(self.pool == "last"), 1)
        counted: Tensor = mask != 0
        if self.pool != "mean":
            counted = counted & (counted.cumsum(1) == (1 if self.pool == "first" else counted.sum(1, keepdim=True)))
        counted = counted.unsqueeze(3 - self.axis)
        shares = x.masked_fill(~counted, 0) / counted.sum(self.axis, keepdim=True).clamp(min=1)
        return shares.sum(self.axis, keepdim=True).to(x.dtype)  # autocast sums in float32

    def _refuse_padding(self, x: Tensor, mask: Tensor) -> None:
        refusal = f"The head on {self.tap!r} would pool padding too"
        if torch.compiler.is_compiling():
            assert_on_device(mask.all(), f"{refusal}. Run it uncompiled to see the fix.")
        elif self.pool is None and not mask.all():
            raise SupervisionError(f"{refusal}: head='conv' takes no attention mask. Leave head= out.")
        elif not mask.all():
            raise SupervisionError(
                f"{refusal}: it can't apply an attention mask of shape {describe(mask)} to {describe(x)}. "
                "Choose another tap, or pass a head= of your own."
            )


class TokenGrid(NamedTuple):
    """Lays tokens out as the map that they came from, without the class tokens. The fields describe the example."""

    tap: str
    axis: int
    grid: Grid
    others: int
    image: tuple[int, ...] | None

    def read(self, x: Tensor, call: Call, mask: Any) -> Tensor:
        tokens, sizes = x.shape[self.axis] - self.others, [list(self.grid.size)]
        if self.image is not None and (image := image_size(call, len(self.image))) is not None:
            strides = strides_of(self.image, self.grid.size)
            # Patches at the border are dropped by some networks, and padded by others.
            sizes = [[(n + pad * (s - 1)) // s for n, s in zip(image, strides, strict=True)] for pad in (0, 1)] + sizes
        for size in sizes:
            if math.prod(size) == tokens:
                return torch.unflatten(x.narrow(self.axis, self.grid.start, tokens), self.axis, size)
        raise SupervisionError(
            f"The tap {self.tap!r} returns {describe(x)}, whose tokens fill no grid at the stride that example_input "
            "showed. Give an example_input whose sides are multiples of the stride, or pass head=."
        )


def strides_of(image: Sequence[int], size: Sequence[int]) -> tuple[int, ...]:
    return tuple(max(1, round(whole / side)) for whole, side in zip(image, size, strict=True))


def fit_head(
    tap: str,
    feature: Feature,
    main_output: Tensor | None,
    head: Callable[[int, int], nn.Module] | str | None,
    pool: str,
    out_channels: int,
) -> tuple[nn.Module, TokenPool | TokenGrid | None]:
    """The head, and what prepares its input. Its layers keep their positions, which are keys of checkpoints."""
    x = feature.value
    if x.ndim > 2 and feature.layout is None and not (callable(head) and x.shape[1] == x.shape[-1]):
        raise SupervisionError(
            f"The tap {tap!r} returns {describe(x)}, and neither its layers nor an input of another size show "
            f"which axis holds the channels. Pass layout={FIRST!r} or layout={LAST!r}."
        )
    last = feature.layout == LAST
    channels, layout, axis = x.shape[-1 if last else 1], [_ChannelsFirst()] if last else [], 1 if last else 2
    is_pooled = head is None and main_output is not None and main_output.ndim <= 2
    if pool != "mean" and not (is_pooled and x.ndim == 3):
        raise SupervisionError(
            f"pool={pool!r} picks a token for the default head of a classifier, but the tap {tap!r} returns "
            f"{describe(x)}, the network {describe(main_output)}, and head is {head!r}. Leave pool= out."
        )
    if callable(head):
        return head(channels, out_channels), None
    if is_pooled:
        made = nn.Sequential(*layout, _Mean(), nn.Linear(channels, out_channels))
        return made, TokenPool(tap, axis, pool) if x.ndim == 3 else None
    if head == "conv":
        if not 3 <= x.ndim <= 5:
            raise SupervisionError(
                f"head='conv' needs a map in 1D to 3D, but the tap {tap!r} returns {describe(x)}. "
                "Choose an earlier tap, or leave head= out."
            )
        stages, width = conv_stages(channels, feature.size)
        made = nn.Sequential(*layout, *stages, _Mean(), nn.Linear(width, out_channels))
        return made, TokenPool(tap, axis, None) if x.ndim == 3 else None
    grid = feature.grid if main_output is not None and main_output.ndim > 3 else None
    axes = len(grid.size if grid else feature.size)
    if main_output is None or axes != main_output.ndim - 2 or axes > 3:
        raise SupervisionError(
            f"The tap {tap!r} returns {describe(x)}, which no 1×1 convolution turns into a map like the "
            f"output {describe(main_output)}. Choose another tap, or pass head=."
        )
    if last and axes == 1:  # a label for each token
        return nn.Linear(channels, out_channels), None
    made = nn.Sequential(*layout, (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1](channels, out_channels, 1))
    return made, TokenGrid(tap, axis, grid, feature.size[0] - math.prod(grid.size), feature.image) if grid else None


class _ChannelsFirst(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(-1, 1)


class _Mean(nn.Module):
    """The mean over all positions or tokens."""

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(2).mean(2) if x.ndim > 2 else x
