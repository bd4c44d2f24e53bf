import asyncio

import pytest

from kvlog_store.errors import StoreBusyError
from kvlog_store.nats.retry import NoStream, RetryBudget, Unavailable


def test_requests_that_fail_together_do_not_stretch_each_others_timeouts():
    budget = RetryBudget(600, "nats://a")

    async def fail_together():
        await asyncio.gather(*(budget.pause(Unavailable()) for _ in range(32)))

    asyncio.run(fail_together())
    assert budget.timeout() < 8


def test_a_stream_that_is_missing_as_an_outage_ends_does_not_stop_readers():
    budget = RetryBudget(0, "nats://a")
    for fault in (Unavailable("down"), NoStream("not found")):
        with pytest.raises(StoreBusyError):
            budget.check(fault)
