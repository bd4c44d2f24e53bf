"""`copy`, in a thread of its own."""

import asyncio
import inspect
import os
import types
from collections.abc import Callable

from kvlog import copying
from kvlog.aio.threads import ThreadPool, finished
from kvlog.copying import CopyProgress, CopyReport
from kvlog.copying.following import Event


async def copy(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    log: str | None = None,
    *,
    progress: Callable[[CopyProgress], object] | None = None,
    rename: str | None = None,
    stop: Event | None = None,
) -> CopyReport:
    """`kvlog.copy`. `progress` is called on the loop, and may be async. Cancelling ends it."""
    copying.check_callbacks(progress, stop)
    loop, is_cancelled = asyncio.get_running_loop(), False

    async def call(now: CopyProgress) -> None:
        if progress and inspect.isawaitable(result := progress(now)):
            await result

    def tell(now: CopyProgress) -> None:
        if is_cancelled:
            raise asyncio.CancelledError
        if progress:
            asyncio.run_coroutine_threadsafe(call(now), loop).result()

    until = (
        None
        if stop is None
        else types.SimpleNamespace(is_set=lambda: is_cancelled or stop.is_set())
    )
    job = ThreadPool(1).submit(
        lambda: copying.copy(source, destination, log, progress=tell, rename=rename, stop=until)
    )
    try:
        await finished(job)
    except asyncio.CancelledError:
        is_cancelled = True
        await finished(job)  # so that both locations are closed
        raise
    return job.result()
