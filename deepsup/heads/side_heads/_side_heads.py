"""Deep supervision for a network that has none."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..._random_state import random_state_kept
from ..._torch_private import running_backward
from ...supervision._errors import SupervisionError, describe, listing
from ...supervision._inputs import forward_of
from ...supervision.deferred._head import Deferred, Skipped
from ._fitting import fit_head
from ._signature import ShowsSignature
from ._survey import FIRST, LAST, example_call, is_batch_first, main_output_of, survey
from ._taps import Tap, find_taps, run_tapped

Layout = Literal["channels_first", "channels_last"]

_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "attention_mask")


class WithSideHeads(nn.Module):
    """Puts a head on each named submodule of a network, with no change to the network.

    In training it returns ``{"main": <the network's output>, "<tap>": <its head's output>, ...}``. In eval mode it
    returns the network's own output, and no head runs. A tapped layer that a training step skips, as under
    LayerDrop, has no loss in that step.

    Args:
        model: Any network.
        taps: Names of submodules that run once, as :func:`list_taps` shows them. ``"block:0"`` is one item of a tuple
            or dict.
        out_channels: The heads' output channels, or classes.
        example_input: A batch, from which the taps' shapes are learned, or just its shape as a list. A tuple is
            unpacked into ``forward``, and so is a mapping of its keywords.
        head: By default a 1×1 convolution where the network's output is dense, and else pooling and a linear layer.
            ``"conv"`` is a light convolutional head for class logits. A factory's
            ``(in_channels, out_channels) -> nn.Module`` gets the tap's output as it is.
        eval_heads: Return the heads in eval mode too.
        layout: Where the channels lie, for all taps or by tap. By default it is proven on the example.
        pool: How a classifier's default head reads the tokens that ``attention_mask`` counts.
        detach: The heads learn, and the network trains bit for bit as without them.
        defer: In training, return the side heads as :class:`Deferred`.

    Raises:
        SupervisionError: If a tap is unknown, doesn't run once, or returns what no head fits.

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
        head: Callable[[int, int], nn.Module] | Literal["conv"] | None = None,
        eval_heads: bool = False,
        layout: Layout | Mapping[str, Layout] | None = None,
        pool: Literal["mean", "first", "last"] = "mean",
        detach: bool = False,
        defer: bool = False,
    ) -> None:
        super().__init__()
        if not (head in (None, "conv") or callable(head)):
            raise ValueError(f"head must be 'conv' or a factory (in_channels, out_channels), but is {head!r}.")
        if pool not in ("mean", "first", "last"):
            raise ValueError(f"pool must be 'mean', 'first' or 'last', but is {pool!r}.")
        names = [taps] if isinstance(taps, str) else [str(tap) for tap in taps]
        self._taps = find_taps(model, names)
        self.model = model
        self.eval_heads = eval_heads
        self.heads = nn.ModuleDict()
        self._defer = defer
        self._detach, self._readers, self._parameter_names = detach, [], list(_positional(model))
        # Only a head of the user's can draw random numbers, as dropout does.
        self._seeds = torch.Generator().manual_seed(torch.initial_seed()) if detach and callable(head) else None
        output, features = survey(model, self._taps, example_call(model, example_input), _stated(layout, names))
        with random_state_kept() if detach else nullcontext():
            for name, feature in features.items():
                if not is_batch_first(feature.value, output):
                    raise SupervisionError(
                        f"The tap {name!r} returns {describe(feature.value)}, but the output is "
                        f"{describe(main_output_of(output))}. Choose a submodule whose output has the batch axis first."
                    )
                made, reader = fit_head(name, feature, main_output_of(output), head, pool, out_channels)
                self.heads[f"on_{name.replace('.', '/')}"] = made.to(feature.value.device, feature.value.dtype)
                self._readers.append(reader)

    @ShowsSignature
    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        if not (self.training or self.eval_heads):
            return self.model(*inputs, **named_inputs)
        output, features = run_tapped(self.model, self._taps, inputs, named_inputs, self._copy, self.training)
        outputs = {"main": output}
        for tap, head, reader, x in zip(self._taps, self.heads.values(), self._readers, features, strict=True):
            if x is None:
                outputs[tap.name] = Skipped()
                continue
            if reader is not None:
                x = reader.read(x, (inputs, named_inputs), self._mask(tap, reader, inputs, named_inputs))
            if self._seeds is not None and not torch.compiler.is_exporting():
                head = _OnItsOwnStream(head, self._seeds)
            outputs[tap.name] = (
                Deferred(head, x) if self._defer and self.training and torch.is_grad_enabled() else head(x)
            )
        return outputs

    @cached_property
    def config(self) -> Any:
        """The network's, if it has one."""
        return self.model.config

    def strip(self) -> nn.Module:
        """The plain network, with its trained weights."""
        return self.model

    def _copy(self, _: Tap, feature: Tensor) -> Tensor:
        """The network may go on to change it in place."""
        return (feature.detach() if self._detach else feature).clone()

    def _mask(self, tap: Tap, reader: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        # Not by zip: torch 2.9 can't compile one of unequal lengths.
        given = {name: inputs[index] for index, name in enumerate(self._parameter_names[: len(inputs)])} | named
        if inputs and isinstance(inputs[0], Mapping):
            given = {**inputs[0], **given}
        is_decoder = "decoder_attention_mask" in self._parameter_names and "decoder" in tap.module.split(".")
        # A classifier's decoder, given nothing of its own, reads the encoder's tokens.
        has_own = "input_ids" not in given or any(given.get(f"decoder_{key}") is not None for key in _TOKEN_INPUTS)
        prefix = "decoder_" if is_decoder and has_own else ""
        mask, tokens = given.get(f"{prefix}attention_mask"), given.get(f"{prefix}input_ids")
        # Causal layers need no mask for padding on the right, so it is often left out.
        if mask is None and tokens is not None and getattr(reader, "pool", None) in ("last", prefix and "mean"):
            padding = getattr(getattr(self.model, "config", None), "pad_token_id", None)
            if padding is not None:
                mask = tokens != padding
                mask[:, 0] |= bool(prefix)  # T5's decoder starts with the pad token
        return mask


def _positional(model: nn.Module) -> Iterator[str]:
    parameters = inspect.signature(forward_of(model)).parameters.values()
    return (parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD)


def _stated(layout: Any, names: list[str]) -> dict[str, str]:
    if layout is None:
        return {}
    stated = (
        {str(name): each for name, each in layout.items()}
        if isinstance(layout, Mapping)
        else dict.fromkeys(names, layout)
    )
    if not all(name in names and each in (FIRST, LAST) for name, each in stated.items()):
        raise ValueError(
            f"layout must be {FIRST!r} or {LAST!r}, or a dict of those by tap ({listing(names)}), but is {layout!r}."
        )
    return stated


class _OnItsOwnStream(nn.Module):
    """A mere fork of the global stream would repeat the same dropout masks for as long as nothing else draws."""

    def __init__(self, head: nn.Module, seeds: torch.Generator) -> None:
        super().__init__()
        if running_backward() is not None and head.training:
            raise SupervisionError(
                "Under detach=True, a head of your own has a random stream that activation checkpointing can't "
                "replay. Checkpoint the network's blocks, and not the whole wrapper."
            )
        self.head, self._seed = head, int(torch.randint(2**31, (), generator=seeds, device="cpu"))

    def forward(self, x: Tensor) -> Any:
        with torch.random.fork_rng([] if x.is_cpu else [x.device], device_type=x.device.type):
            torch.default_generator.manual_seed(self._seed)
            if not x.is_cpu:
                torch.get_device_module(x.device).manual_seed(self._seed)
            return self.head(x)
