"""Objects that earlier releases pickled, as ``save_hyperparameters()`` and ``torch.save(criterion)`` do.

A user's ``torch.load`` runs before any hook of ours. So importing this registers the modules that those pickles name,
and gives each class whose fields have changed a ``__setstate__`` that renames them.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import MISSING, fields
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from ..heads.side_heads._side_heads import WithSideHeads
from ..heads.side_heads._taps import Tap
from ..supervision import _criterion
from ..supervision._criterion import DeepSupervisionLoss
from ..supervision._derived import Derived
from ..supervision._engine import Engine
from ..supervision._term import OPTIONS, Term, TermSpec
from ._layouts import layout_of_format_1

_State = dict[str, Any]

# Each old module, and the new home of each class in it. None stands for one of which only the fields are needed.
_MOVED: dict[str, dict[str, str | None]] = {
    "supervision._selection": {"Layout": None},
    "supervision._layout": {"Layout": None},
    "supervision._eval_names": {"Hints": None},
    "heads._side_heads": {
        "WithSideHeads": "heads.side_heads._side_heads",
        **dict.fromkeys(("_ChannelsFirst", "_Mean"), "heads.side_heads._fitting"),
    },
    "heads._fitting": dict.fromkeys(("TokenPool", "TokenGrid", "_ChannelsFirst", "_Mean"), "heads.side_heads._fitting"),
    "heads._channels": {"Grid": "heads.side_heads._channels"},
    "heads._taps": {"Tap": "heads.side_heads._taps"},
    "heads._early_exit": {"EarlyExit": "heads.exits._early_exit"},
    "gradients._per_sample": {"Options": "gradients.per_sample._steps"},
    "recipes.detection._picture": {"BoxImages": "recipes.detection"},
    "recipes.keypoints._picture": {"KeypointImages": "recipes.keypoints"},
    "recipes.segmentation._padding": {"Padding": "recipes.segmentation._inference._padding"},
    "training._troubles": {"Troubles": None},
    "training._monai_metrics": {"MonaiMetric": "training.metrics._monai"},
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        homes = _MOVED[self.__name__.removeprefix("deepsup.")]
        if name not in homes:
            raise AttributeError(name)
        if homes[name] is None:
            return SimpleNamespace
        return getattr(importlib.import_module(f"deepsup.{homes[name]}"), name)


sys.modules.update({f"deepsup.{name}": _OldModule(f"deepsup.{name}") for name in _MOVED})
vars(_criterion)["Hooks"] = SimpleNamespace


def _upgrades(cls: type[nn.Module]) -> Callable[[Callable[[Any], None]], None]:
    def register(upgrade: Callable[[Any], None]) -> None:
        def __setstate__(self: nn.Module, state: _State) -> None:
            super(cls, self).__setstate__(state)  # type: ignore[misc]
            upgrade(self)

        cls.__setstate__ = __setstate__  # type: ignore[method-assign]

    return register


@_upgrades(Term)
def _term(term: Term) -> None:
    if "_spec" not in (state := vars(term)):  # 0.1
        old = {field.name: state.pop(f"_{field.name}") for field in fields(TermSpec) if field.default is MISSING}
        old.update({name: Derived(old[name]) for name in ("target", "mask") if callable(old[name])})
        state["_spec"] = TermSpec(**old)
    state.update(OPTIONS | state)


@_upgrades(DeepSupervisionLoss)
def _criterion_of(criterion: DeepSupervisionLoss) -> None:
    state = vars(criterion)
    state.update(OPTIONS | {"_side_share": None} | state)
    if "_engine" not in state:  # 0.1
        main, layout = state.pop("_main"), state.pop("_seen")
    elif isinstance(state["_engine"].layout, SimpleNamespace):  # 0.2
        main, layout = state["_engine"].main, state["_engine"].layout
    else:
        return
    engine = state["_engine"] = Engine(main)
    engine.layout = layout_of_format_1({"layout": vars(layout), **vars(layout)}, criterion)
    engine.combiner = state["_modules"].get("_combiner")


@_upgrades(WithSideHeads)
def _side_heads(wrapper: WithSideHeads) -> None:
    if "_readers" not in (state := vars(wrapper)):  # 0.1
        taps = [Tap(name, name) for name in state["_taps"]]
        state.update(_taps=taps, _readers=[None] * len(taps), _detach=False, _seeds=None)
    state.setdefault("_defer", False)
