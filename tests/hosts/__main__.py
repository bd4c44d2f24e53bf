"""Runs the built wheel in the hosts where Python programs really run."""

import argparse
import fcntl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.hosts.environments import PROJECT, MissingError, Workspace
from tests.hosts.matrix import HOSTS


def main():
    parser = argparse.ArgumentParser("python -m tests.hosts", description=__doc__)
    parser.add_argument(
        "hosts",
        nargs="*",
        metavar="HOST",
        help=f"of {', '.join(HOSTS)}. By default all. A host that is missing is skipped, "
        "unless it is named here.",
    )
    parser.add_argument("--source", type=Path, default=PROJECT, help="build this checkout instead")
    parser.add_argument("-k", metavar="EXPRESSION", help="only these tests, as in pytest")
    options = parser.parse_args()
    if unknown := [name for name in options.hosts if name not in HOSTS]:
        parser.error(f"no such host: {', '.join(unknown)}. There are: {', '.join(HOSTS)}")

    lines, failed = [], False
    with tempfile.TemporaryDirectory(prefix="kvlog-hosts-") as folder, open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two runs would replace each other's wheel
        workspace = Workspace(Path(folder), options.source.resolve())
        for name in options.hosts or HOSTS:
            print(f"\n## {name}", flush=True)
            started = time.monotonic()
            try:
                passed, summary = workspace.test(HOSTS[name], options.k)
                verdict = "ok" if passed else "FAILED"
            except MissingError as error:
                verdict, summary = "FAILED" if options.hosts else "skipped", str(error)
            except subprocess.CalledProcessError:
                verdict, summary = "FAILED", "kvlog cannot be installed there"
            failed |= verdict == "FAILED"
            lines.append(f"{name:<12} {verdict:<8} {time.monotonic() - started:4.0f} s  {summary}")
    print("", *lines, sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
