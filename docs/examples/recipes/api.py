"""Takes orders over HTTP, and answers once they are confirmed."""

import contextlib
import os
from typing import Annotated

from fastapi import Body, FastAPI, Request
from fastapi.responses import JSONResponse
from shop import CODEC, LOCATION, PARTITIONS, Order

import kvlog


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    async with kvlog.aio.LogManager(LOCATION, sender_id="api") as manager:
        yield {"orders": await manager.open_log("orders", partitions=PARTITIONS, codec=CODEC)}


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=202)
async def take_order(
    request: Request,
    customer: Annotated[str, Body(min_length=1, max_length=100)],
    cents: Annotated[int, Body(gt=0, le=100_000_000)],
):
    message = await request.state.orders.add(Order(customer, cents), key=customer)
    return {"sender_id": message.sender_id, "id": message.id}  # it is on disk by now


@app.get("/status")
async def status(request: Request):
    now = await request.state.orders.status()
    billing = now.markers.get("billing")
    unbilled = billing.lag if billing else now.messages
    return {"orders": now.messages, "unbilled": unbilled, "process": os.getpid()}


@app.exception_handler(kvlog.StoreError)
async def store_failed(request: Request, error: kvlog.StoreError):
    return JSONResponse({"detail": "the order may not have been taken"}, status_code=503)
