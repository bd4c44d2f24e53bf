"""A new process, since this one has long since freed large blocks."""

import platform

import pytest

from tests.support.processes import run

COUNT_MAPPED_BLOCKS = """
import ctypes

class Info(ctypes.Structure):
    _fields_ = [("before", ctypes.c_int * 3), ("mapped", ctypes.c_int), ("rest", ctypes.c_int * 6)]

libc = ctypes.CDLL(None)
libc.mallinfo.restype = Info
with LogManager(sys.argv[1]) as manager:
    manager.open_log("orders").add(b"one").result()
    before = libc.mallinfo().mapped
    block = bytes(2 * 1024 * 1024)
    print(libc.mallinfo().mapped - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's malloc")
def test_using_a_log_leaves_the_threshold_of_malloc_alone(tmp_path):
    assert int(run(COUNT_MAPPED_BLOCKS, tmp_path).stdout) == 1
