import asyncio

from kvlog_store.nats.effort import Effort, Unavailable


def test_requests_that_fail_together_do_not_stretch_each_others_timeouts():
    effort = Effort(600, "nats://a")

    async def fail_together():
        await asyncio.gather(*(effort.pause(Unavailable()) for _ in range(32)))

    asyncio.run(fail_together())
    assert effort.timeout() < 8
