"""``init_from``: whatever fits of a file of weights, under whichever prefix."""

import pickle
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._extras import require
from .._checkpoints import check_sums

_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
_MOST_LISTED = 12


def init_from(module: nn.Module, path: Path) -> list[str]:
    """Load the weights, and say what was loaded and what was not."""
    theirs = {_uncompiled(key): value for key, value in _tensors(_read(path))}
    # The criterion's tensors, such as class weights, belong to the new task.
    own = {key: value for key, value in _tensors(module.state_dict()) if not key.startswith("criterion.")}
    mine = {_uncompiled(key): value for key, value in own.items()}
    found = _prefixes(theirs, mine)
    if not found:
        raise ValueError(
            f"Nothing in {path} fits the network. It has {_examples(theirs)}, and the network {_examples(mine)}. "
            "Choose the model that these weights are for."
        )
    pairs = _pairs(theirs, mine, *found[0])
    loaded = _fitting(theirs, mine, pairs)
    module.load_state_dict(
        {key: theirs[loaded[_uncompiled(key)]] for key in own if _uncompiled(key) in loaded}, strict=False
    )

    shared = {mine[key].data_ptr() for key in loaded if not is_lazy(mine[key])}  # tied weights are stored once
    fresh = [key for key in mine if key not in pairs and (is_lazy(mine[key]) or mine[key].data_ptr() not in shared)]
    named = set(pairs.values())
    lists = {
        "Skipped, as their shape differs": [key for key in pairs if key not in loaded],
        "Not in the file": fresh,
        "Not in the network": [key for key in theirs if key not in named],
    }
    names = f", with {found[0][0]!r} as {found[0][1]!r}" if found[0][0] != found[0][1] else ""
    lines = [f"Starting from {len(loaded)} of the network's {len(mine)} tensors in {path}{names}."]
    lines += [f"  {title}: {_layers(keys)}" for title, keys in lists.items() if keys]
    for other in found[1:]:
        if _pairs(theirs, mine, *other) != pairs:
            lines.append(
                f"  {other[0]!r} as {other[1]!r} fits as well. For that, save those tensors under those names."
            )
    return lines


def _prefixes(theirs: dict[str, Tensor], mine: dict[str, Tensor]) -> list[tuple[str, str]]:
    """The pairs of the file's prefix and the network's under which most tensors fit, shortest first."""
    by_ending, votes = defaultdict(list), Counter[tuple[str, str]]()
    for key, value in mine.items():
        for prefix, ending in _cuts(key):
            by_ending[ending, None if is_lazy(value) else value.shape].append(prefix)
    for key, value in theirs.items():
        for prefix, ending in _cuts(key):
            votes.update((prefix, own) for shape in (value.shape, None) for own in by_ending.get((ending, shape), ()))

    def is_no_accident(source: str, target: str) -> bool:
        """Any two networks have some layer of one shape. So most of one must be named in the other, or be below it."""
        below = [sum(key.startswith(p) for key in keys) / len(keys) for p, keys in ((source, theirs), (target, mine))]
        pairs = _pairs(theirs, mine, source, target)
        is_broad = min(below) > 0.5 or _are_most(pairs, mine) or _are_most(pairs.values(), theirs)
        return is_broad and bool(_fitting(theirs, mine, pairs))

    for count in sorted(set(votes.values()), reverse=True)[:5]:
        tied = sorted((pair for pair, n in votes.items() if n == count), key=lambda pair: len("".join(pair)))
        if found := [pair for pair in tied[:20] if is_no_accident(*pair)]:
            return found
    return []


def _are_most(keys: Collection[str], tensors: dict[str, Tensor]) -> bool:
    """Whether these are most of the tensors, by number and by size."""
    sizes = {key: 1 if is_lazy(value) else value.numel() for key, value in tensors.items()}
    return 2 * len(keys) > len(sizes) and 2 * sum(sizes[key] for key in keys) > sum(sizes.values())


def _pairs(theirs: dict[str, Tensor], mine: dict[str, Tensor], source: str, target: str) -> dict[str, str]:
    """The file's name for each tensor of the network that it has."""
    names = {target + key.removeprefix(source): key for key in theirs if key.startswith(source)}
    return {key: names[key] for key in mine if key in names}


def _cuts(key: str) -> list[tuple[str, str]]:
    return [(key[:i], key[i:]) for i in range(len(key)) if i == 0 or key[i - 1] == "."]


def _fitting(theirs: dict[str, Tensor], mine: dict[str, Tensor], pairs: dict[str, str]) -> dict[str, str]:
    """The pairs of the layers in which every tensor fits."""
    shaped = [key for key in pairs if not is_lazy(mine[key])]
    misfits = {_layer(key) for key in shaped if theirs[pairs[key]].shape != mine[key].shape}
    return {key: source for key, source in pairs.items() if _layer(key) not in misfits}


def _uncompiled(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _layer(key: str) -> str:
    """A weight and its bias go together; a position embedding, say, stands alone."""
    parent, _, name = key.rpartition(".")
    return parent if name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked") else key


def _layers(keys: list[str]) -> str:
    layers = list(dict.fromkeys(_layer(key) or key for key in keys))
    return ", ".join(layers[:_MOST_LISTED]) + f" and {len(layers) - _MOST_LISTED} more" * (len(layers) > _MOST_LISTED)


def _examples(tensors: dict[str, Tensor]) -> str:
    shown = [f"{key} {'' if is_lazy(value) else tuple(value.shape)}" for key, value in list(tensors.items())[:2]]
    return f"{len(tensors)} tensors" + f", such as {' and '.join(shown)}" * bool(shown)


def _tensors(node: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors by dotted name, so that ``{"model": ..., "epoch": ...}`` is one more prefix."""
    if isinstance(node, Tensor):
        yield prefix.removesuffix("."), node
    for key, value in node.items() if isinstance(node, Mapping) else ():
        if isinstance(key, str):
            yield from _tensors(value, f"{prefix}{key}.")


def _read(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Give init_from a checkpoint or a file of weights.")
    check_sums(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    load_safetensors = require("safetensors.torch", "recipes").load_file if is_safetensors else None
    try:
        stored = load_safetensors(path) if load_safetensors else _load(path)
    except Exception as error:  # each reader has its own
        raise ValueError(f"{path} is cut short or holds no weights. Copy it again, or use another file.") from error
    if isinstance(stored, _Inert):
        raise ValueError(f"{path} holds a whole pickled network. Save its state_dict() for init_from.")
    if not (isinstance(stored, Mapping) and "state_dict" in stored):
        return stored
    copies = {key: value for key, value in stored.items() if re.search(r"^state_dict|(^|_)ema(_|$)", str(key))}
    return stored["state_dict"] if len(copies) == 1 else copies


def _load(path: Path) -> Any:
    with path.open("rb") as file:  # by name, torch would go by the suffix
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # many a checkpoint has a Namespace or a config beside its weights
            file.seek(0)
            module = SimpleNamespace(__name__="", Unpickler=_TensorsOnly, load=lambda f, **_: _TensorsOnly(f).load())
            return torch.load(file, map_location="cpu", weights_only=False, pickle_module=module)


class _Inert:
    """Stands for any class or function that a file names, and does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = add = __init__


class _TensorsOnly(pickle.Unpickler):
    """Imports and calls nothing but what makes a tensor or a dict."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in _REBUILDERS:
            return super().find_class(module, name)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert
