"""public_api.txt lists what is public, so that a change to it shows in a diff. Rewrite it by running this module."""

import importlib
import inspect
import re
from pathlib import Path

from omegaconf import OmegaConf

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/public_api.txt"
RECIPES = [f"deepsup.recipes.{task}" for task in ("classification", "detection", "edges", "keypoints", "segmentation")]
MODULES = ["deepsup", "deepsup.losses", "deepsup.lightning", *RECIPES]


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self" and not p.name.startswith("_")]))


def own_members(cls):
    """The public methods that deepsup adds to what torch and Lightning define."""
    theirs = {name for base in cls.__mro__ if not base.__module__.startswith("deepsup") for name in dir(base)}
    return [name for name in dir(cls) if name not in theirs and not name.startswith("_")]


def keys(node, prefix=""):
    for key, value in node.items():
        if key != "hydra" and key != "defaults" and not key.startswith("_"):
            yield from keys(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [prefix + key]


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_class = isinstance(thing, type)
            if is_class and issubclass(thing, Exception):
                yield f"{path}: {thing.__base__.__name__}"
                continue
            yield path + (signature(thing.__init__ if is_class else thing) if callable(thing) else "")
            for member in own_members(thing) if is_class else ():
                value = getattr(thing, member)
                yield f"{path}.{member}{signature(value) if inspect.isfunction(value) else ''}"
    for file in sorted((ROOT / "conf").rglob("*.yaml")):
        name = file.relative_to(ROOT).with_suffix("").as_posix()
        yield name
        if file.parent.name not in ("experiment", "debug"):
            yield from (f"{name}: {key}" for key in keys(OmegaConf.to_container(OmegaConf.load(file))))


def test_the_version_is_the_changelogs_newest():
    newest = re.search(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert importlib.import_module("deepsup").__version__ == newest[1]


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text(encoding="utf-8").splitlines()


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    names = {f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__}
    assert {name.replace(".lightning", "") for name in names} == set(re.findall(r"^::: (.*)", reference, re.MULTILINE))


def test_configs_name_public_modules_only():
    text = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "conf").rglob("*.yaml"))
    for module, name in re.findall(r"_target_: (deepsup[\w.]*)\.(\w+)", text):
        assert module in MODULES
        assert name in importlib.import_module(module).__all__


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
