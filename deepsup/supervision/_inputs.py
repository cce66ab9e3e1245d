"""How a batch's inputs become the arguments of a network's ``forward``."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from ._nested import as_arguments

# As text, since annotations may be strings. ``dict[str, Tensor]`` is no match.
_TENSOR = re.compile(r"""['"]?(typing\.)?(Optional\[)?(torch\.)?\w*Tensor( \| None)?\]?['"]?""")


def as_call(forward: Callable[..., Any], inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional arguments and the keywords. A tuple is unpacked into the former.

    A lone mapping is unpacked into keywords if ``forward`` takes every key, its first parameter is among them, and
    there are two keys or more, or that parameter is annotated as a tensor. Else it is one argument.
    """
    arguments = as_arguments(inputs)
    if len(arguments) != 1 or not isinstance(mapping := arguments[0], Mapping):
        return arguments, {}
    try:
        signature = inspect.signature(forward)
        signature.bind_partial(**mapping)
    except (TypeError, ValueError):  # a key that it doesn't take, or no signature to read
        return arguments, {}
    first = next(iter(signature.parameters.values()), None)
    if first is None or first.name not in mapping:
        return arguments, {}
    is_meant = len(mapping) > 1 or _TENSOR.fullmatch(inspect.formatannotation(first.annotation))
    return ((), dict(mapping)) if is_meant else (arguments, {})


def forward_of(network: Any) -> Callable[..., Any]:
    """The ``forward`` that its author wrote, behind the wrappers that take any arguments and pass them on."""
    while type(network).__name__ in ("OptimizedModule", "DistributedDataParallel", "DataParallel", "WithSideHeads"):
        network = next(network.children())
    forward: Callable[..., Any] = network.forward
    return forward


def call(network: Any, inputs: Any) -> Any:
    arguments, keywords = as_call(forward_of(network), inputs)
    return network(*arguments, **keywords)
