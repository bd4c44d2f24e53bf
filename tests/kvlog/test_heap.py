"""A new process, since this one has long since freed large blocks."""

import platform

import pytest

from tests.support.processes import run

BATCHES = 200
COUNT_FAULTS = f"""
import resource

batch = [bytes(100)] * 3000
with LogManager(sys.argv[1]) as manager:
    log = manager.open_log("orders", durable=False, send_delay=0)
    log.add_many(batch)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range({BATCHES}):
        log.add_many(batch)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's malloc")
def test_batches_reuse_their_memory(tmp_path):
    faults = run(COUNT_FAULTS, tmp_path).stdout
    assert int(faults) / BATCHES < 10  # each copy of a batch has 75 pages
