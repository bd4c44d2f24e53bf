"""The docs' examples run, their links lead somewhere, and the API page names the whole API."""

import collections
import pathlib
import re
import runpy
import subprocess
import sys

import pytest

import kvlog

ROOT = pathlib.Path(__file__).resolve().parent.parent
README, CONTRIBUTING = ROOT / "README.md", ROOT / "CONTRIBUTING.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
INTERNALS = sorted((ROOT / "docs" / "internals").glob("*.md"))
PAGES = [README, CONTRIBUTING, ROOT / "CHANGELOG.md", *MANUAL, *INTERNALS]
EXAMPLES = sorted((ROOT / "docs" / "examples").glob("*.py"))

FOLLOWED = ("tutorial.md", "recipes.md")  # by test_recipes.py
SCRIPTS = [page for page in PAGES if page.name not in FOLLOWED]


def name_of(page):
    return str(page.relative_to(ROOT))


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def links_of(page):
    """Each link within the repository, as a path and an anchor, which may be empty."""
    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in links]


def anchors_of(page):
    """As GitHub makes them from the headings. A repeated heading gets a number."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    texts = (re.sub(r"\]\(.*?\)", "", heading).lower() for heading in headings)
    counts = collections.Counter(re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in texts)
    return {*counts, *(f"{name}-{n}" for name, count in counts.items() for n in range(1, count))}


def run(script, folder):
    folder.mkdir()
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [p for p in SCRIPTS if python_of(p)], ids=name_of)
def test_a_pages_python_blocks_run_as_one_script(page, tmp_path):
    (tmp_path / "page.py").write_text(python_of(page))
    run(tmp_path / "page.py", tmp_path / "empty")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    run(example, tmp_path / "empty")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    broken = [
        f"{path.name}#{anchor}".rstrip("#")
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    """The internals may be left to CONTRIBUTING.md."""
    linked = {path for path, _ in links_of(README)}
    assert [name_of(page) for page in (CONTRIBUTING, *MANUAL) if page not in linked] == []
    linked |= {path for path, _ in links_of(CONTRIBUTING)}
    assert [name_of(page) for page in INTERNALS if page not in linked] == []


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_the_format_pages_reader_reads_rewritten_files(compression, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(python_of(ROOT / "docs/internals/format.md"))
    read_log = runpy.run_path("page.py")["read_log"]
    lane = tmp_path / "data" / "log.kvlog" / "0-0"
    with kvlog.LogManager("data") as manager:
        log = manager.open_log("log", compression=compression)
        for turn in range(4):
            for number in range(500 - 100 * turn):
                log.add(b"%d in turn %d;" % (number, turn) * 20, key=str(number))
            log.erase(str(turn))  # which also ends the file
        log.add_many([b"as it was added"] * 100).result()
        log.close()  # the page's reader does not read the journal
        log = manager.open_log("log")
        assert list(read_log(lane.parent)) == [(m.offset, m.content) for m in log.read()]
        log.configure(compact=True)
        log.compact()
        expected = [(message.offset, message.content) for message in log.read()]
    assert len(expected) == 599
    assert not (lane / "000000000001.dq").exists()  # it was merged
    assert list(read_log(lane.parent)) == expected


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
