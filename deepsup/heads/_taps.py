"""Reading the outputs of named submodules during a forward pass."""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_private import add_forward_hook, in_function_forward
from ..supervision._errors import SupervisionError, describe, listing
from ..supervision._nested import tensors_in
from ..supervision._tree import is_head


def check_names(model: nn.Module, taps: Sequence[str]) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    for tap in taps:
        if tap not in modules:
            nearest = difflib.get_close_matches(str(tap), modules, n=5, cutoff=0)
            raise SupervisionError(f"The tap {tap!r} names no submodule. The nearest are {listing(nearest)}.")
    if not taps or "main" in taps or len({modules[tap] for tap in taps}) < len(taps):
        raise SupervisionError(f"The taps must be distinct submodules, none called 'main', but are {listing(taps)}.")


def run_tapped(model: nn.Module, taps: Sequence[str], *inputs: Any, **named: Any) -> tuple[Any, list[Tensor]]:
    """The model's output and a copy of each tap's. The hooks last for this call only, so the model stays plain."""
    seen: list[list[Any]] = [[] for _ in taps]
    removers = [
        add_forward_hook(model.get_submodule(tap), partial(_keep, tap, outputs))
        for tap, outputs in zip(taps, seen, strict=True)
    ]
    try:
        output = model(*inputs, **named)
    finally:
        for remove in removers:
            remove()
    for tap, outputs in zip(taps, seen, strict=True):
        if len(outputs) != 1:
            raise SupervisionError(
                f"The tap {tap!r} ran {len(outputs)} times in one forward pass. Choose a submodule that is called "
                "once, such as the block around it, and not a list of modules."
            )
    return output, [outputs[0] for outputs in seen]


def _keep(tap: str, outputs: list[Any], module: nn.Module, inputs: Any, output: Any) -> None:
    tensors = [output] if isinstance(output, Tensor) else [t for t in tensors_in(output) if is_head(t)]
    if len(tensors) != 1:
        raise SupervisionError(
            f"The tap {tap!r} returns {len(tensors)} tensors ({', '.join(map(describe, tensors))}). "
            "Choose a submodule in or after it that returns one."
        )
    if not torch.compiler.is_compiling() and in_function_forward():
        raise SupervisionError(
            f"The tap {tap!r} runs inside reentrant checkpointing, where its output has no gradient. "
            "Call checkpoint(..., use_reentrant=False)."
        )
    outputs.append(tensors[0].clone())  # the network may go on to change it in place


@contextmanager
def layer_widths(model: nn.Module, taps: Sequence[str]) -> Iterator[dict[str, list[tuple[int, bool]]]]:
    """For each tap, the layers that ran up to it: their channel counts, and whether they keep channels last."""
    layers: list[tuple[int, bool]] = []
    widths: dict[str, list[tuple[int, bool]]] = {}

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim > 2 and getattr(module, "weight", None) is not None:
            last = isinstance(module, nn.Linear | nn.LayerNorm | nn.RMSNorm | nn.Embedding)
            layers.append((output.shape[-1 if last else 1], last))
        widths.update({tap: list(layers) for tap in taps if model.get_submodule(tap) is module})

    handles = [module.register_forward_hook(note) for module in model.modules()]
    try:
        yield widths
    finally:
        for handle in handles:
            handle.remove()


def has_channels_last(shape: Sequence[int], layers: list[tuple[int, bool]]) -> bool:
    """Tokens ``(B, T, C)`` look like a 1D map ``(B, C, L)``. The last layer of a fitting width tells them apart."""
    for width, last in reversed(layers):
        if width in (shape[1], shape[-1]):
            return last if shape[1] == shape[-1] else width == shape[-1]
    return False
