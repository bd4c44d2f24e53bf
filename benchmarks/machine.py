"""What the figures were measured on."""

import importlib.metadata
import os
import platform
import re
import sqlite3
import subprocess
from pathlib import Path

from kvlog_store.build import COMPILED

PACKAGES = ("lmdb", "rocksdict", "diskcache", "persist-queue", "queuelib", "huey", "nats-py")


def file_system(folder: Path) -> str:
    return subprocess.check_output(["df", "--output=fstype", folder], text=True).split()[-1]


def _kvlog() -> str:
    return f"kvlog {importlib.metadata.version('kvlog')} ({'' if COMPILED else 'not '}compiled)"


def describe(folder: Path) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = ".".join(platform.release().split(".")[:2])
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of "
        f"{model[1] if model else platform.machine()} with {memory:.0f} GiB, Linux {kernel}, "
        f"{file_system(folder)}. Python {platform.python_version()}, {_kvlog()}, {versions}, "
        f"SQLite {sqlite3.sqlite_version}."
    )
