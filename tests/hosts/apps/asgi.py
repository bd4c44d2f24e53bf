"""The same for ASGI: kvlog.aio for the adds that are awaited, a module-level log for the rest."""

import asyncio
import itertools
import os

import kvlog

OPTIONS = {} if os.environ.get("DEFAULT_OPTIONS") else {"send_delay": 600}
log = kvlog.LogManager(os.environ["LOCATION"]).open_log("log", partitions=2, **OPTIONS)
beating = []


async def beat(path):
    """Adds until the worker ends, and notes each message whose `add` has returned."""
    with open(path, "ab", buffering=0) as returned:
        for number in itertools.count():
            log.add(content := b"%d.%d" % (os.getpid(), number))
            returned.write(content + b"\n")
            await asyncio.sleep(0.001)


async def application(scope, receive, send):
    if scope["type"] == "lifespan":
        await receive()
        async with kvlog.aio.LogManager(os.environ["LOCATION"]) as manager:
            scope["state"]["log"] = await manager.open_log("log")
            await send({"type": "lifespan.startup.complete"})
            await receive()
        log.close()  # uvicorn ends a worker by raising SIGTERM again, so no exit handler runs
        await send({"type": "lifespan.shutdown.complete"})
        return
    if "BEATS" in os.environ and not beating:
        beating.append(asyncio.create_task(beat(os.environ["BEATS"])))
    _, verb, content = scope["path"].split("/")
    reply = str(os.getpid())
    if verb == "wait":
        message = await scope["state"]["log"].add(content.encode(), key=content)
        reply += f" {message.sender_id} {message.id}"
    elif verb == "forget":
        log.add(content.encode(), key=content)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": reply.encode()})
