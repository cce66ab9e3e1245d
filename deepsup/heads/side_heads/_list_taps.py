"""The places of a network that can take a head."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ...supervision._tree import is_head
from .._flops import counting
from ._fitting import strides_of
from ._survey import Feature, example_call, is_batch_first, survey, trial
from ._taps import Tap, offered


class TapInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    layout: str | None
    stride: int | tuple[int, ...] | None
    flops_share: float


class TapTable(list[TapInfo]):
    def __repr__(self) -> str:
        rows = [("tap", "shape", "layout", "stride", "FLOPs so far")]
        rows += [(t.name, str(t.shape), t.layout or "", str(t.stride or ""), f"{t.flops_share:.1%}") for t in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def list_taps(model: nn.Module, example_input: Any) -> list[TapInfo]:
    """The submodules that can take a head, in the order in which they finish. The list prints as a table.

    The network runs in eval mode, and is left as it was. ``example_input`` is as for :class:`WithSideHeads`.

    Returns:
        A record for each, with ``name``; ``shape``, on the example; ``layout``, which is ``None`` for a vector and
        where it must be stated; ``stride``, in input pixels, if it is a map or a grid of tokens; and ``flops_share``,
        the share of the network's FLOPs that have run when it returns.

    >>> net = nn.Sequential(nn.Conv2d(4, 4, 2, 2), nn.Conv2d(4, 48, 1))
    >>> list_taps(net, [1, 4, 6, 6])
    tap  shape          layout          stride  FLOPs so far
    0    (1, 4, 3, 3)   channels_first  2       25.0%
    1    (1, 48, 3, 3)  channels_first  2       100.0%
    """
    inputs, named = call = example_call(model, example_input)
    runs: dict[str, list[tuple[list[str | None], int]]] = defaultdict(list)

    def note(name: str, module: nn.Module, _: Any, output: Any) -> None:
        items = [item for item, tensor in offered(output).items() if is_head(tensor)]
        runs[name].append(([None] if None in items else items, counter.get_total_flops()))

    with trial(model), ExitStack() as hooks, counting() as counter:
        for name, module in model.named_modules():
            if name not in ("", "main"):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        model(*inputs, **named)
    shares = {
        Tap(name if item is None else f"{name}:{item}", name, item): flops / max(1, counter.get_total_flops())
        for name, ((items, flops), *again) in runs.items()
        for item in (() if again else items)
    }
    output, features = survey(model, list(shares), call, {})
    return TapTable(
        TapInfo(name, tuple(feature.value.shape), feature.layout, _stride(feature), share)
        for (name, feature), share in zip(features.items(), shares.values(), strict=True)
        if is_batch_first(feature.value, output)
    )


def _stride(feature: Feature) -> int | tuple[int, ...] | None:
    if feature.image is None or feature.layout is None:
        return None
    strides = strides_of(feature.image, feature.grid.size if feature.grid else feature.size)
    return strides[0] if len(set(strides)) == 1 else strides
