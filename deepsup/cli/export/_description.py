"""The JSON file beside an export: what a program without deepsup must know to use it."""

from pathlib import Path
from typing import Any

from ...recipes._module import RecipeModule
from .._report import as_json, say
from .._writing import write_whole


def numbered(kind: str, count: int) -> list[str]:
    return [kind] if count == 1 else [f"{kind}_{i}" for i in range(count)]


def write_description(export: Path, module: Any, specs: list[dict[str, Any]], **more: Any) -> None:
    """``specs`` has each input's shape and dtype, and its name if it has one."""
    inputs = [{"name": name} | spec for name, spec in zip(numbered("input", len(specs)), specs, strict=True)]
    recipe = module._about_export() if isinstance(module, RecipeModule) else {}  # noqa: SLF001
    path = export.with_name(f"{export.name}.json")
    write_whole(path, as_json({"inputs": inputs, **more, **recipe}))
    say(f"Wrote {path}")
