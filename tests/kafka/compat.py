"""Runs kafka-python's integration tests against `kvlog serve`: `make kafka-compat`.

They come from the source distribution of the installed version, which pip fetches into .tools.
Each test must pass, unless docs/internals/kafka.md gives its reason, and then it must not.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
KAFKA_VERSION = "2.7"
"""What kafka-python takes the server for, by its Fetch. Tests of later releases skip themselves."""


def fetch_tests(version, folder):
    cache = ROOT / ".tools" / "kafka-python" / version
    if not any(cache.glob("*.tar.gz")):
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", cache]
        wanted = ["--no-binary", "kafka-python", f"kafka-python=={version}"]
        subprocess.run(command + wanted, check=True)
    with tarfile.open(next(cache.glob("*.tar.gz"))) as archive:
        tests = [each for each in archive if each.name.split("/")[1:2] == ["test"]]
        archive.extractall(folder, tests, filter="data")
    [source] = folder.iterdir()
    (source / "test" / "__init__.py").touch()  # or Python's own package of that name would win
    return source


def excused():
    section = (ROOT / "docs/internals/kafka.md").read_text().partition("make kafka-compat")[2]
    return set(re.findall(r"`((?:test_|Test)\w+)`", section))


def outcomes(report):
    """Each test's names, from its module to its function, and how it ended."""
    for case in ElementTree.parse(report).iter("testcase"):
        names = [*case.get("classname").split(".")[2:], case.get("name").partition("[")[0]]
        kinds = {child.tag for child in case}
        failed = kinds & {"failure", "error"}
        yield names, "failed" if failed else "skipped" if "skipped" in kinds else "passed"


def main(arguments):
    version = importlib.metadata.version("kafka-python")
    with tempfile.TemporaryDirectory(prefix="kvlog-compat-") as scratch:
        source = fetch_tests(version, Path(scratch, "source"))
        command = [sys.executable, "-m", "pytest", "test/integration", "-q", "--tb=no", "-rN"]
        command += ["-p", "tests.kafka.compat_plugin", "--timeout=120", "--junitxml=report.xml"]
        variables = {"KAFKA_VERSION": KAFKA_VERSION, "KAFKA_ROOT": scratch, "PYTHONPATH": str(ROOT)}
        command += ["--disable-warnings", *arguments]
        subprocess.run(command, cwd=source, env=os.environ | variables)
        results = list(outcomes(source / "report.xml"))
    reasons = excused()
    wrong = [
        (names, how) for names, how in results if (how == "passed") == bool(reasons & set(names))
    ]
    for names, how in wrong:
        print(f"{'::'.join(names)} {how}, which is not what docs/internals/kafka.md says")
    passed = sum(how == "passed" for _, how in results)
    print(f"kafka-python {version}: {passed} of {len(results)} passed; {len(wrong)} unexplained.")
    return 1 if wrong or not passed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
