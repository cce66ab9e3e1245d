"""Files that no reader sees a part of."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write ``path``, beside it. If that goes well, it gets its name, as do files written next to it."""
    folder = path.with_name(f".{path.name}.partial")
    if folder.is_file():
        folder.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder / path.name
        for file in folder.iterdir():
            file.replace(path.with_name(file.name))
    finally:
        rmtree(folder, ignore_errors=True)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
