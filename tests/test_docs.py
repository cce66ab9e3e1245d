import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import deepsup

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    for number, block in enumerate(blocks(page), 1):
        exec(compile(block, f"{page}, example {number}", "exec"), names)


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_the_docs_point_to_each_example(script):
    assert any(f"examples/{script.name}" in page.read_text(encoding="utf-8") for page in PAGES.values())


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if path.name == "api.md":
            assert not anchor or f"::: {anchor}\n" in path.read_text(encoding="utf-8")
        elif anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_docstring_examples_run():
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(deepsup.__path__, "deepsup.")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 20
    assert sum(result.failed for result in results) == 0


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["architecture.md"].read_text(encoding="utf-8"))
    paths = [path for top in ("deepsup", "tests", "conf", "tools") for path in (ROOT / top, *(ROOT / top).rglob("*"))]
    known = [path.as_posix() + "/" * path.is_dir() for path in paths]
    assert len(named) > 50
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in known)] == []
