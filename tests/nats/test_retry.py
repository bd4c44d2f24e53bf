import asyncio

import pytest

from kvlog_store.errors import StoreBusyError
from kvlog_store.nats.retry import Effort, NoStream, Unavailable


def test_requests_that_fail_together_do_not_stretch_each_others_timeouts():
    effort = Effort(600, "nats://a")

    async def fail_together():
        await asyncio.gather(*(effort.pause(Unavailable()) for _ in range(32)))

    asyncio.run(fail_together())
    assert effort.timeout() < 8


def test_a_stream_that_is_missing_as_an_outage_ends_does_not_stop_readers():
    effort = Effort(0, "nats://a")
    for fault in (Unavailable("down"), NoStream("not found")):
        with pytest.raises(StoreBusyError):
            effort.check(fault)
