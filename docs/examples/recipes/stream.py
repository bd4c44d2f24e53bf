"""Sends a log to browsers as server-sent events, which resume after a lost connection."""

import contextlib
import json
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Request
from fastapi.responses import HTMLResponse, StreamingResponse

import kvlog

PAGE = """<!doctype html><pre id="news"></pre><script>
new EventSource("/events").onmessage = (event) => news.append(JSON.parse(event.data) + "\\n");
</script>"""


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    async with kvlog.aio.LogManager("./data") as manager:
        yield {"log": await manager.open_log("news", partitions=4)}


app = FastAPI(lifespan=lifespan)


@app.get("/")
async def page():
    return HTMLResponse(PAGE)


@app.get("/events")
async def events(
    request: Request, key: str | None = None, last_event_id: Annotated[str, Header()] = ""
):
    log = request.state.log
    try:
        cursor = kvlog.Cursor.parse(last_event_id) if last_event_id else await log.cursor("start")
        consumer = await log.consumer(kvlog.ReadMarker.from_cursor(cursor), key=key)
    except kvlog.ConfigError as error:
        raise HTTPException(400, str(error)) from None
    return StreamingResponse(stream(consumer, cursor), media_type="text/event-stream")


async def stream(consumer, cursor):
    async with consumer:
        async for message in consumer:
            cursor = cursor.after(message)
            text = message.content.decode(errors="replace")
            yield f"id: {cursor}\ndata: {json.dumps(text)}\n\n"
