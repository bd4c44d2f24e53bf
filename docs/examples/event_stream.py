"""Streams a log to browsers as server-sent events: uvicorn event_stream:app --workers 2

Each event's id is a cursor. A browser that reconnects sends its last one in `Last-Event-ID`, and
any worker goes on from there. So it gets each event once, and the server keeps nothing for it.
"""

import contextlib
import json
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Request
from fastapi.responses import StreamingResponse

import kvlog


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    async with kvlog.aio.LogManager("./data") as manager:
        yield {"log": await manager.open_log("news", partitions=4, codec=kvlog.JsonCodec())}


app = FastAPI(lifespan=lifespan)


@app.get("/events")
async def events(request: Request, last_event_id: Annotated[str, Header()] = ""):
    log = request.state.log
    try:
        cursor = kvlog.Cursor.parse(last_event_id) if last_event_id else await log.cursor("start")
        consumer = await log.consumer(kvlog.ReadMarker.from_cursor(cursor))
    except kvlog.ConfigError as error:
        raise HTTPException(400, str(error)) from None
    return StreamingResponse(stream(consumer, cursor), media_type="text/event-stream")


async def stream(consumer, cursor):
    async with consumer:
        async for message in consumer:
            cursor = cursor.after(message)
            yield f"id: {cursor}\ndata: {json.dumps(message.value)}\n\n"
