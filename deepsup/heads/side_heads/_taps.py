"""Reading the outputs of named submodules during a forward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch_private import add_forward_hook, in_function_forward
from ...supervision._errors import SupervisionError, describe, listing
from ...supervision._nested import items_of, tensors_in
from ...supervision._tree import is_head
from .._submodules import find_submodule


class Tap(NamedTuple):
    """``"block:0"`` is the item ``"0"`` of what the module ``"block"`` returns."""

    name: str
    module: str
    item: str | None = None


def find_taps(model: nn.Module, names: Sequence[str]) -> list[Tap]:
    known = dict(model.named_modules(remove_duplicate=False))
    taps = [Tap(name, name) if name in known or ":" not in name else Tap(name, *name.split(":", 1)) for name in names]
    advice = "deepsup.list_taps(model, example_input) shows all that can take a head."
    places = {
        (find_submodule(tap.module, model, argument=f"The tap {tap.name!r}", advice=advice), tap.item) for tap in taps
    }
    if not taps or "main" in names or len(places) < len(taps):
        raise SupervisionError(f"The taps must be distinct submodules, none called 'main', but are {listing(names)}.")
    return taps


def offered(output: Any) -> dict[str | None, Tensor]:
    """What can be tapped in a module's output, by item. ``None`` stands for its only tensor."""
    whole = [(None, output), *((str(key), item) for key, item in items_of(output) or ())]
    found = [(key, [tensor for tensor in tensors_in(item) if is_head(tensor)]) for key, item in whole]
    return {None: output} if isinstance(output, Tensor) else {key: each[0] for key, each in found if len(each) == 1}


def run_tapped(
    model: nn.Module,
    taps: Sequence[Tap],
    inputs: Any,
    named: Any,
    keep: Callable[[Tap, Tensor], Any],
    may_skip: bool = False,
) -> tuple[Any, list[Any]]:
    """The model's output, and ``keep`` of each tap's. The hooks last for this call only, so the model stays plain.

    Args:
        may_skip: A tap that does not run, as under LayerDrop, gives ``None``.
    """
    seen: list[list[Any]] = [[] for _ in taps]
    removers = []
    for tap, kept in zip(taps, seen, strict=True):
        module = model.get_submodule(tap.module)
        removers.append(add_forward_hook(module, tap.name, partial(_read, tap, module, keep, kept)))
    try:
        output = model(*inputs, **named)
    finally:
        for remove in reversed(removers):
            remove()
    for tap, kept in zip(taps, seen, strict=True):
        if len(kept) > 1 or not (kept or may_skip):
            raise SupervisionError(
                f"The tap {tap.name!r} ran {len(kept)} times in one forward pass. Choose a submodule that is called "
                "once, such as the block around it, and not a list of modules."
            )
    return output, [kept[0] if kept else None for kept in seen]


def _read(
    tap: Tap, own: nn.Module, keep: Callable[..., Any], kept: list[Any], module: nn.Module, _: Any, output: Any
) -> None:
    if module is not own:  # the replicas of DataParallel share their hooks
        return
    tensors = offered(output)
    if tap.item not in tensors:
        found = [tensor for tensor in tensors_in(output) if is_head(tensor)]
        choices = [tap.module if item is None else f"{tap.module}:{item}" for item in tensors]
        raise SupervisionError(
            f"The tap {tap.module!r} returns {len(found)} tensors ({', '.join(map(describe, found))}), "
            f"so {tap.name!r} is not one tensor. "
            + (f"Choose from {listing(choices)}." if choices else "Choose a submodule in or after it.")
        )
    if not torch.compiler.is_compiling() and in_function_forward():
        raise SupervisionError(
            f"The tap {tap.name!r} runs inside reentrant checkpointing, where its output has no gradient. "
            "Call checkpoint(..., use_reentrant=False)."
        )
    if tensors[tap.item].is_nested:
        raise SupervisionError(
            f"The tap {tap.name!r} returns a nested tensor. Give nn.TransformerEncoder enable_nested_tensor=False."
        )
    kept.append(keep(tap, tensors[tap.item]))
