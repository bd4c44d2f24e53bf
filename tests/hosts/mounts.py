"""Mounts that only this test run sees, and that the kernel removes when it ends."""

import contextlib
import ctypes
import functools
import subprocess
import sys

import pytest

_CLONE_NEWNS = 0x20000


@functools.cache
def _has_own_mounts():
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(_CLONE_NEWNS):
        return False
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    return True


@contextlib.contextmanager
def mounted(point, *command):
    """Run a command that mounts something at its last argument, `point`."""
    if not _has_own_mounts():
        pytest.skip("mounting needs root on Linux")
    if not point.exists():
        point.mkdir(parents=True)
    done = subprocess.run([*command, point], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"it cannot be mounted here: {done.stderr.strip()}")
    try:
        yield point
    finally:
        subprocess.run(["umount", "--lazy", point], check=True)
