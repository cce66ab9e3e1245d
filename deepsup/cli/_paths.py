"""Which values of a config are paths, and where they lead."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ._config import as_text, from_text, typed_in

_PATH_KEY = re.compile(r"(^|[._])(root|dir|directory|folder|path|dirpath|file)s?(\.\d+)?$")


def names_a_path(key: str) -> bool:
    return bool(_PATH_KEY.search(key))


def exists(text: str, folder: Path = Path()) -> bool:
    return bool(text) and os.path.exists(folder / _expanded(text))  # noqa: PTH110  # Path's raises on long text


def _expanded(text: str) -> str:
    return os.path.expanduser(text)  # noqa: PTH111  # Path's raises on an unknown ~name


def refuse_url(key: str, value: object) -> None:
    if re.match(r"""['"]?[\w+.:-]{2,}://""", str(value)):
        raise ValueError(f"{key} must be a path on this machine, or on a mounted file system, but is the URL {value}.")


def local(key: str, value: object) -> Path:
    """The absolute path that a command's own key gives. A link keeps its name."""
    refuse_url(key, value)
    return typed_in() / _expanded(str(value))


def leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested dicts, under its dotted key. A list is a value, unless it holds dicts."""
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        yield key, node
        return
    for name, child in node.items():
        yield from leaves(child, f"{key}.{name}" if key else str(name))


def anchor_paths(config: DictConfig) -> None:
    """Make absolute the paths that lead somewhere from here, so that a checkpoint finds them from any folder."""
    for key, node in config.items_ex(resolve=False):
        if isinstance(node, DictConfig):
            _anchor(node, typed_in(), is_data=key == "data")


def _anchor(node: DictConfig, start: Path, *, is_data: bool) -> None:
    raw: Any = OmegaConf.to_container(node)
    folders = {
        key: start / _expanded(from_text(v)) for key, v in raw.items() if isinstance(v, str) and names_a_path(str(key))
    }

    def anchored(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [anchored(key, item) for item in value]
        is_path = isinstance(value, str) and (names_a_path(key) or (is_data and re.search(r"\w[/.]\w", value)))
        if not is_path or not exists(text := from_text(value), start):
            return value
        # labels=a.csv may be meant from the root beside it.
        if (
            is_data
            and not key.endswith("root")
            and any(exists(text, folder) for other, folder in folders.items() if other != key)
        ):
            return value
        return as_text(start / _expanded(text))

    for key, value in raw.items():
        if isinstance(value, dict):
            _anchor(node[key], start, is_data=is_data)
        elif (new := anchored(str(key), value)) != value:
            node[key] = new
