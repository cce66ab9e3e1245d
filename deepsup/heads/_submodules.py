"""Submodules that the user names."""

import difflib

from torch import nn

from ..supervision._errors import SupervisionError, listing


def find_submodule(name: str, *roots: object, argument: str, advice: str = "") -> nn.Module:
    """The submodule of that name in the first of ``roots`` that has one."""
    owners = [root for root in reversed(roots) if isinstance(root, nn.Module)]
    modules = {key: part for root in owners for key, part in root.named_modules(remove_duplicate=False) if key}
    if name not in modules:
        nearest = difflib.get_close_matches(name, modules, n=5, cutoff=0)
        raise SupervisionError(f"{argument} names no submodule. The nearest are {listing(nearest)}. {advice}".strip())
    found: nn.Module = modules[name]
    return found
