"""A connection's bytes: sized messages in and out, with little read ahead."""

import asyncio
import struct
from collections.abc import Callable
from typing import cast

from kvlog.aio.threads import wake
from kvlog.kafka import limits
from kvlog.kafka.client import Client, ClientGone
from kvlog.kafka.memory import ResponseMemory

SIZE = struct.Struct(">i")
_LINGER_SECONDS = 1.0
_PIECE_BYTES = 128 * limits.KIB


class Channel(asyncio.BufferedProtocol):
    def __init__(
        self,
        client: Client,
        scratch: memoryview,
        memory: ResponseMemory,
        warn: Callable[[str], None],
    ) -> None:
        """All channels of a loop share `scratch`, since each read is copied out of it at once."""
        self._client = client
        self._scratch = scratch
        self._memory = memory
        self._warn = warn
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._output = bytearray()
        self._wanted = 0
        self._waiter: asyncio.Future[None] | None = None
        self._paused = self._blocked = self._backed_up = False
        self._lost = self._loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(limits.SMALL_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport, self._output = None, bytearray()
        self._client.leave()
        self._memory.drained(self)
        wake(self._lost)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch[: max(self._room(), limits.KIB)]

    def buffer_updated(self, nbytes: int) -> None:
        self._buffer += self._scratch[:nbytes]
        if self._waiter and self._wanted and len(self._buffer) >= self._wanted:
            wake(self._waiter)
        if self._transport and self._room() <= 0:
            self._paused = True
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked = False
        self._loop.call_soon(self._flush)

    async def peek(self, size: int) -> bytearray:
        """Once the client has read what was sent: a buffer that starts with the next `size` bytes.

        What has arrived stays readable after the client has gone, as a producer without acks needs.
        """
        while len(self._buffer) < size or (self._backed_up and not self._client.gone):
            if self._transport is None:
                raise ClientGone
            self._wanted = size
            if self._paused and self._room() > 0:
                self._paused = False
                self._transport.resume_reading()
            self._waiter = self._loop.create_future()
            try:
                await self._client.wait(self._waiter)
            except ClientGone:
                if len(self._buffer) < size:
                    raise
        return self._buffer

    def take(self, size: int) -> bytes:
        """The message that follows its size, once `peek` has seen both."""
        end = SIZE.size + size
        with memoryview(self._buffer) as view:
            data = bytes(view[SIZE.size : end])
        del self._buffer[:end]
        self._wanted = 0
        if self._paused and self._transport and self._room() > 0:
            self._paused = False
            self._transport.resume_reading()
        return data

    def send(self, *parts: bytes) -> None:
        """A small message leaves once the loop has done what else is ready.

        Each write wakes a client, which may take the processor and its caches. So many idle
        consumers cost much less if all their answers are made first.
        """
        if self._transport is None:
            return
        if not self._output:
            self._loop.call_soon(self._flush)
        self._output += SIZE.pack(sum(map(len, parts)))
        for part in parts:
            self._output += part
        if len(self._output) > limits.KIB:
            self._flush()

    def unsent_bytes(self) -> int:
        return len(self._output)

    def abort(self, reason: str | None = None) -> None:
        if reason and not self._client.gone:
            self._warn(f"closed a connection from {self._client.host}: {reason}")
        self._client.leave()
        if self._transport:
            self._transport.abort()

    async def close(self) -> None:
        """What is unsent gets a moment to leave."""
        if self._transport and not self._transport.is_closing():
            self._transport.write(bytes(self._output))
            self._transport.close()
        if self._transport:
            await asyncio.wait([self._lost], timeout=_LINGER_SECONDS)
            self.abort()

    def _flush(self) -> None:
        """A piece at a time: with TLS, the transport does not tell how much it has taken on."""
        transport, output = self._transport, self._output
        if transport is None or transport.is_closing():
            return
        while output and not (self._blocked or transport.is_closing()):
            transport.write(output[:_PIECE_BYTES])
            del output[:_PIECE_BYTES]
        if output:
            self._backed_up = True
            self._memory.blocked(self)
        elif self._backed_up:
            self._backed_up = False
            self._memory.drained(self)
            if self._waiter:
                wake(self._waiter)

    def _room(self) -> int:
        return max(self._wanted, limits.SMALL_BYTES) - len(self._buffer)
