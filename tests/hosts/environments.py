"""Installs the wheel for each host, and runs pytest there.

The tests run from a copy, so that no interpreter can import kvlog from the checkout. Interpreters
and virtual environments are kept in .tools/, and get the new wheel at each run.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

from tests.support.nats_cluster import find_server

PROJECT = Path(__file__).parents[2]
TOOLS = PROJECT / ".tools"
_TEST_PACKAGES = ["freezegun", "hypothesis", "pytest", "pytest-timeout"]
_EXTRAS = ["arrow", "kafka", "nats", "postgres", "prometheus"]


class MissingError(Exception):
    """This machine does not have the host, and cannot get it."""


class Workspace:
    def __init__(self, folder, source):
        self._folder = folder
        self._source = source
        self._installed = set()
        for part in "docs", "tests":
            shutil.copytree(PROJECT / part, folder / part)
        shutil.copy(PROJECT / "pyproject.toml", folder)

    def test(self, host, keywords=None):
        """Whether the host's tests passed, and their counts."""
        server = _nats_server(host.nats)
        python = self._install(host)
        report = self._folder / "report.xml"
        report.unlink(missing_ok=True)
        command = [python, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}"]
        command += ["-k", keywords] if keywords else []
        command += [f"tests/{path}" for path in host.tests]
        variables = {**os.environ, "NATS_SERVER": str(server or "")}
        variables.pop("PYTHONPATH", None)
        status = subprocess.run(command, cwd=self._folder, env=variables).returncode
        if not report.exists():
            return False, f"pytest ended with status {status}"
        counts = ElementTree.parse(report).find("testsuite").attrib
        failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
        passed = int(counts["tests"]) - failed - skipped
        if status == 0 and not passed:
            raise MissingError("all its tests were skipped, for the reasons above")
        return status == 0, f"{passed} passed, {failed} failed, {skipped} skipped"

    def _install(self, host):
        version = host.python or _version_of(sys.executable)
        venv = TOOLS / "venvs" / (version + "-floors" * host.floors)
        python = venv / "bin" / "python"
        if venv not in self._installed:
            if not _succeeds(python, "-m", "pip", "--version"):
                subprocess.run([_interpreter(version), "-m", "venv", "--clear", venv], check=True)
            floors = [*self._floors(), "psycopg[binary]"] if host.floors else []
            wheel = self._wheel(python, version)
            _pip(python, "install", "--force-reinstall", "--no-deps", wheel)
            _pip(python, "install", f"{wheel}[nats]", *floors, *_TEST_PACKAGES)
            self._installed.add(venv)
        for package in host.packages:
            try:
                _pip(python, "install", package)
            except subprocess.CalledProcessError:
                raise MissingError(f"pip cannot install {package} here") from None
        return python

    def _wheel(self, python, version):
        """Compiled modules fit only the Python that built them."""
        folder = self._folder / "dist" / version
        if not folder.exists():
            variables = {"KVLOG_BUILD_CACHE": str(TOOLS / "compiled"), **os.environ}
            if version.endswith("t"):  # which is never compiled
                variables.pop("KVLOG_COMPILE", None)
            _pip(python, "wheel", "--no-deps", "--wheel-dir", folder, self._source, env=variables)
        [wheel] = folder.iterdir()
        return wheel

    def _floors(self):
        project = tomllib.loads((self._source / "pyproject.toml").read_text())["project"]
        extras = [each for extra in _EXTRAS for each in project["optional-dependencies"][extra]]
        return [each.replace(">=", "==") for each in project["dependencies"] + extras]


def _interpreter(version):
    """The running one, or one on the PATH, or else conda-forge's."""
    prefix = TOOLS / f"python{version}"
    ours = prefix / "bin" / "python"
    for candidate in [sys.executable, shutil.which(f"python{version}"), ours]:
        if candidate and _version_of(candidate) == version:
            return candidate
    if not shutil.which("micromamba"):
        raise MissingError(f"neither python{version} nor micromamba is on the PATH")
    package = "python-freethreading" if version.endswith("t") else "python"
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
    create += ["--override-channels", "-c", "conda-forge", f"{package}={version.rstrip('t')}"]
    if subprocess.run(create).returncode or _version_of(ours) != version:
        raise MissingError(f"micromamba cannot install Python {version} here")
    return ours


def _version_of(python):
    """None unless it runs and can make virtual environments: a version manager's stub may not."""
    code = "import ensurepip, sys; print('%d.%d' % sys.version_info[:2] + sys.abiflags)"
    done = _succeeds(python, "-c", code)
    return done and done.stdout.strip()


def _nats_server(which):
    if which == "oldest":
        return find_server()
    if subprocess.run([PROJECT / "scripts" / "get-nats-server.sh", "newest"]).returncode:
        raise MissingError("the newest nats-server cannot be fetched here")
    return TOOLS / "nats-server-newest"


def _succeeds(*command):
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None


def _pip(python, verb, *arguments, env=None):
    subprocess.run([python, "-m", "pip", verb, "-qq", *arguments], env=env, check=True)
