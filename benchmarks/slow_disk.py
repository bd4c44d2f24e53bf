"""A disk whose syncs take a millisecond longer, as on a cloud volume, for new processes."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.harness import Unavailable

_SOURCE = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int fd) { usleep(1000); return syscall(SYS_fsync, fd); }
int fdatasync(int fd) { usleep(1000); return syscall(SYS_fdatasync, fd); }
"""


@contextlib.contextmanager
def library(folder: Path) -> Iterator[str]:
    """A case's server, whose value is for `preloaded`."""
    if not (compiler := shutil.which("cc")):
        raise Unavailable("it needs a C compiler, `cc`, to slow the syncs down")
    path = str(folder / "slow_disk.so")
    command = [compiler, "-shared", "-fPIC", "-o", path, "-x", "c", "-"]
    if subprocess.run(command, input=_SOURCE, text=True).returncode:
        raise Unavailable("`cc` cannot build the library that slows the syncs down")
    with preloaded(path):  # the loader only warns of a library that it cannot load
        maps = subprocess.check_output([sys.executable, "-c", "print(*open('/proc/self/maps'))"])
    if b"slow_disk.so" not in maps:
        raise Unavailable("the library that slows the syncs down cannot be loaded from --folder")
    yield path


def preloaded(path: str | None) -> contextlib.AbstractContextManager[object]:
    """Processes that start meanwhile have the library, if there is one."""
    return mock.patch.dict(os.environ, {"LD_PRELOAD": path} if path else {})
