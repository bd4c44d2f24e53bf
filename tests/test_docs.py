"""The docs' examples run, their links lead somewhere, and the API page names the whole API."""

import pathlib
import re
import subprocess
import sys

import pytest

import kvlog

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = sorted((ROOT / "docs" / "examples").glob("*.py"))


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def run(script, folder):
    folder.mkdir()
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [p for p in PAGES if python_of(p)], ids=lambda path: path.name)
def test_a_pages_python_blocks_run_as_one_script(page, tmp_path):
    (tmp_path / "page.py").write_text(python_of(page))
    run(tmp_path / "page.py", tmp_path / "empty")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    run(example, tmp_path / "empty")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text()
    methods = [
        name
        for kind in (
            kvlog.Log,
            kvlog.LogManager,
            kvlog.Subscription,
            kvlog.Consumer,
            kvlog.Cursor,
            kvlog.ReadMarker,
        )
        for name in dir(kind)
    ]
    names = [name for name in (*kvlog.__all__, *methods) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
