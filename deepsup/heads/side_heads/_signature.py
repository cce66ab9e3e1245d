"""A wrapper's ``forward`` that shows the signature of the network inside."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from ..._torch_private import never_traced_first

_WRAPPER = inspect.Parameter("_wrapper", inspect.Parameter.POSITIONAL_ONLY)
_LABELS = inspect.Parameter("labels", inspect.Parameter.KEYWORD_ONLY, default=None)


class ShowsSignature:
    """Decorates the ``forward`` of a module that passes its arguments on to ``self.model``.

    Hugging Face's Trainer drops the columns that the instance's ``forward`` doesn't name, and looks for ``labels`` in
    that of the class. An attribute of the instance would do for the first, but would bind shallow copies to the
    original.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        *others, keywords = inspect.signature(forward).parameters.values()
        forward.__signature__ = inspect.Signature([*others, _LABELS, keywords])  # type: ignore[attr-defined]
        self.forward = forward

    def __get__(self, wrapper: Any, owner: type | None = None) -> Callable[..., Any]:
        if wrapper is None:
            return self.forward
        if torch.compiler.is_dynamo_compiling():
            return functools.partial(self.forward, wrapper)

        @functools.wraps(self.forward)
        def forward(*inputs: Any, **named_inputs: Any) -> Any:
            return self.forward(*inputs, **named_inputs)

        parameters = inspect.signature(wrapper.model.forward).parameters.values()
        forward.__signature__ = inspect.Signature([_WRAPPER, *parameters])  # type: ignore[attr-defined]
        return MethodType(forward, wrapper)


never_traced_first(ShowsSignature.__get__)
