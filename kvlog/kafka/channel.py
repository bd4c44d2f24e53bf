"""A connection's bytes: sized messages in and out, with little read ahead.

It uses the socket itself. asyncio's transports drop what has arrived once a write fails or TLS
ends, and that may be the last records of a producer without acks.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
import struct
from collections.abc import Callable

from kvlog.aio.threads import wake
from kvlog.kafka import limits
from kvlog.kafka.client import Client, ClientGone
from kvlog.kafka.memory import ResponseMemory

SIZE = struct.Struct(">i")
_LINGER_SECONDS = 1.0
_NOT_YET = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError

_Callback = Callable[[], None] | None


class Channel:
    def __init__(
        self,
        sock: socket.socket,
        client: Client,
        scratch: memoryview,
        memory: ResponseMemory,
        warn: Callable[[str], None],
    ) -> None:
        """All channels of a loop share `scratch`, since each read is copied out of it at once."""
        self._socket, self._fd = sock, sock.fileno()
        self._client = client
        self._scratch = scratch
        self._memory = memory
        self._warn = warn
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray()
        self._output = bytearray()
        self._wanted = 0
        self._waiter: asyncio.Future[None] | None = None
        self._reader: _Callback = None
        self._writer: _Callback = None
        self._is_open = self._may_receive = self._may_send = True

    async def start_tls(self, context: ssl.SSLContext) -> None:
        """Raises `OSError`."""
        self._socket = secure = context.wrap_socket(
            self._socket, server_side=True, do_handshake_on_connect=False
        )
        while True:
            try:
                secure.do_handshake()
                return self._watch(None, None)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wish:
                ready = self._loop.create_future()
                end, reads = functools.partial(wake, ready), isinstance(wish, ssl.SSLWantReadError)
                self._watch(end if reads else None, None if reads else end)
            await self._client.wait(ready)

    async def peek(self, size: int) -> bytearray:
        """Once the client has read what was sent: a buffer that starts with the next `size` bytes.

        What has arrived stays readable after the client has gone, as a producer without acks needs.
        """
        while len(self._buffer) < size or (self._writer and not self._client.gone):
            if not self._may_receive:
                raise ClientGone
            self._wanted, self._waiter = size, self._loop.create_future()
            self._read_on()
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
        self._read_on()
        return data

    def send(self, *parts: bytes) -> None:
        """A small message leaves once the loop has done what else is ready.

        Each write wakes a client, which may take the processor and its caches. So many idle
        consumers cost much less if all their answers are made first.
        """
        if not self._may_send:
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
        self._watch(None, None)
        self._is_open = self._may_receive = False
        self._stop_sending()
        self._socket.close()

    async def close(self) -> None:
        """What is unsent gets a moment to leave."""
        self._may_receive = False
        self._watch(None, self._writer)
        self._flush()
        if self._output:
            self._waiter = self._loop.create_future()
            await asyncio.wait([self._waiter], timeout=_LINGER_SECONDS)
        if self._may_send and isinstance(self._socket, ssl.SSLSocket):
            with contextlib.suppress(OSError, ValueError):
                self._socket.unwrap()
        self.abort()

    def _read_on(self) -> None:
        if self._reader is None and self._may_receive and self._room() > 0:
            self._watch(self._receive, self._writer)
            if isinstance(self._socket, ssl.SSLSocket) and self._socket.pending():
                self._loop.call_soon(self._receive)

    def _receive(self) -> None:
        """TLS gives a record at a time, and the socket does not tell of what it has kept back."""
        while self._may_receive and (room := self._room()) > 0:
            try:
                count = self._socket.recv_into(self._scratch[:room])
            except _NOT_YET:
                break
            except OSError:
                count = 0
            self._buffer += self._scratch[:count]
            self._may_receive = count > 0
            if not isinstance(self._socket, ssl.SSLSocket):
                break
        if self._waiter and self._wanted and len(self._buffer) >= self._wanted:
            wake(self._waiter)
        if not self._may_receive:
            self._client.leave()
        if not self._may_receive or self._room() <= 0:
            self._watch(None, self._writer)

    def _flush(self) -> None:
        try:
            while self._output:
                del self._output[: self._socket.send(self._output)]
        except _NOT_YET:
            self._watch(self._reader, self._flush)
            self._memory.blocked(self)
        except OSError:
            self._stop_sending()
        else:
            self._on_drained()

    def _stop_sending(self) -> None:
        self._may_send, self._output = False, bytearray()
        self._on_drained()

    def _on_drained(self) -> None:
        self._memory.drained(self)
        if self._writer:
            self._watch(self._reader, None)
        if self._waiter and (not self._may_receive or 0 < self._wanted <= len(self._buffer)):
            wake(self._waiter)

    def _watch(self, reader: _Callback, writer: _Callback) -> None:
        """What the loop calls when the socket can be read, and when it can be written."""
        loop, fd = self._loop, self._fd
        if self._is_open and reader != self._reader:
            loop.add_reader(fd, reader) if reader else loop.remove_reader(fd)
            self._reader = reader
        if self._is_open and writer != self._writer:
            loop.add_writer(fd, writer) if writer else loop.remove_writer(fd)
            self._writer = writer

    def _room(self) -> int:
        return max(self._wanted, limits.SMALL_BYTES) - len(self._buffer)
