"""The module's ``eval_heads``: all heads outside training, checked on the first batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..heads._all_heads import all_heads, require_all_heads
from ..supervision._nested import map_tensors


class EvalHeads:
    def __init__(self, where: bool | str | None) -> None:
        if not isinstance(where, bool | str | None) or where == "":
            raise ValueError(f"eval_heads must be True, False or the name of a submodule, but is {where!r}.")
        self._where = where or False
        self._is_checked = False

    def run(self, module: nn.Module, network: nn.Module, infer: Callable[[], Any]) -> Any:
        """What ``infer`` returns while the network gives all its heads."""
        where = self._where
        if where is False:
            return infer()
        if isinstance(where, str) and where not in dict(network.named_modules()):
            network = module if where in dict(module.named_modules()) else network  # as in "model.decoder"
        if not self._is_checked:
            with torch.compiler.set_stance("force_eager"), all_heads(network, False):
                require_all_heads(network, where, _first_call(network, infer))
            self._is_checked = True
        with all_heads(network, where):
            return infer()


class _Called(BaseException):
    """Ends an inference early. It is no ``Exception``, which that code may catch."""


def _on_copies(network: nn.Module, *call: Any) -> Any:
    """A network may change its inputs in place."""
    arguments, keywords = map_tensors(torch.clone, call)
    return network(*arguments, **keywords)


def _first_call(network: nn.Module, infer: Callable[[], Any]) -> Callable[[], Any]:
    """The first call of the network that succeeds inside ``infer``: one window of many, say."""
    calls: list[Any] = []

    def note(_: nn.Module, *call: Any) -> None:
        calls[:] = map_tensors(torch.clone, call)

    def stop(*_: Any) -> None:
        raise _Called(partial(_on_copies, network, *calls))

    try:
        with (
            network.register_forward_pre_hook(note, with_kwargs=True, prepend=True),
            network.register_forward_hook(stop),
        ):
            infer()
    except _Called as called:
        first: Callable[[], Any] = called.args[0]
        return first
    return infer
