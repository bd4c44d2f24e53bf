"""The build of an editable install, on a copy of its scripts and a package of two tiny modules."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
# Without `site`, or this checkout's own finder would be installed first.
IMPORT = """
import sys
sys.path += ["scripts", *{packages}]
import kvlog_build.checkout
kvlog_build.checkout.install()
from kvlog import hot
print(hot.answer(), hot.__file__.rpartition(".")[2])
"""


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(SCRIPTS, folder / "scripts")
        (folder / "kvlog").mkdir()
        self.write("__init__.py", "")
        self.write("hot.py", "def answer():\n    return 1\n")
        self.write("hot.pxd", "")

    def write(self, name, text):
        (self.folder / "kvlog" / name).write_text(text)

    def run(self, **variables):
        packages = [path for path in sys.path if path.endswith("-packages")]
        kept = {name: value for name, value in os.environ.items() if not name.startswith("KVLOG_")}
        command = [sys.executable, "-S", "-B", "-c", IMPORT.format(packages=packages)]
        variables = {**kept, "CFLAGS": "-O0", **variables}
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True)
        return (done.stdout + done.stderr).decode().strip()

    def builds(self):
        return {path: path.stat().st_mtime_ns for path in self.folder.rglob("*.so")}


@pytest.fixture
def checkout(tmp_path):
    compiler = pytest.importorskip("kvlog_build.compiler", reason="kvlog is not a checkout")
    if reason := compiler.obstacle():
        pytest.skip(reason)
    return Checkout(tmp_path)


@pytest.mark.long
def test_an_edit_is_compiled_by_the_next_import_and_only_then(checkout):
    assert checkout.run() == "1 so"
    builds = checkout.builds()
    assert checkout.run() == "1 so"
    assert checkout.builds() == builds
    checkout.write("hot.py", "def answer():\n    return 2\n")
    assert checkout.run() == "2 so"
    checkout.write("hot.pxd", "cpdef double answer()\n")
    assert checkout.run() == "2.0 so"
    assert not list((checkout.folder / "kvlog").glob("*.so"))


@pytest.mark.long
def test_a_module_is_rebuilt_when_declarations_that_it_uses_change(checkout):
    checkout.write("kinds.py", "")
    checkout.write("kinds.pxd", "ctypedef int number\n")
    checkout.write("hot.pxd", "from kvlog.kinds cimport number\ncpdef number answer()\n")
    assert checkout.run() == "1 so"
    checkout.write("kinds.pxd", "ctypedef double number\n")
    assert checkout.run() == "1.0 so"


def test_it_runs_uncompiled_on_request_or_without_a_compiler(checkout):
    assert checkout.run(KVLOG_COMPILE="0") == "1 py"
    assert checkout.run(CC="no-such-compiler") == "1 py"
    assert "there is no C compiler" in checkout.run(CC="no-such-compiler", KVLOG_COMPILE="1")


def test_an_error_of_cython_is_raised(checkout):
    checkout.write("hot.pxd", "cpdef no_such_type answer()\n")
    assert "'no_such_type' is not a type identifier" in checkout.run()
