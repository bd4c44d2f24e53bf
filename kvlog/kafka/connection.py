"""One client's requests, in order.

Rules:

- Produce requests overlap, so that they can share a commit. Any other starts once all before it are
  answered, and holds up those behind it, as in Kafka.
- Before sign-in, only ApiVersions and the sign-in itself are decoded.
- The size and the API of a request are checked before the rest of it is read.
"""

import asyncio
import collections
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping

import attrs

from kvlog.kafka import limits
from kvlog.kafka.channel import SIZE, Channel
from kvlog.kafka.client import Client, ClientGone
from kvlog.kafka.fetch import FIRST_FETCH_VERSION
from kvlog.kafka.limits import Limits
from kvlog.kafka.memory import RequestMemory, ResponseMemory
from kvlog.kafka.produce import ProduceApi, has_failed
from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.apis import APIS, Api, Request
from kvlog.kafka.protocol.errors import Code, KafkaError, ProtocolError
from kvlog.kafka.protocol.schema import Values
from kvlog.kafka.runtime import Runtime
from kvlog.kafka.sasl import SignIn
from kvlog.kafka.users import Users
from kvlog_store.clock import steady

Handler = Callable[[Request, Client], Awaitable[Values]]

_OVERLAPPING = 16
_START_BYTES = 8
_TLS_HELLO = b"\x16\x03"
_SIGN_IN_APIS = (apis.SASL_HANDSHAKE, apis.SASL_AUTHENTICATE)
_BEFORE_SIGN_IN = {api.key for api in (apis.API_VERSIONS, *_SIGN_IN_APIS)}
_REPEATED = {apis.FETCH.key, apis.HEARTBEAT.key}
_WAITING = {apis.FETCH.key, apis.JOIN_GROUP.key, apis.SYNC_GROUP.key}
_VERSIONS = [
    {
        "api_key": key,
        "min_version": FIRST_FETCH_VERSION if api is apis.FETCH else 0,
        "max_version": api.versions[-1],
    }
    for key, api in APIS.items()
]


@attrs.frozen(kw_only=True)
class Services:
    """What a server's connections share."""

    runtime: Runtime
    limits: Limits
    tls: ssl.SSLContext | None
    users: Users | None
    handlers: Mapping[Api, Handler]
    produce: ProduceApi
    requests: RequestMemory
    decoded: RequestMemory
    responses: ResponseMemory
    scratch: memoryview = attrs.Factory(lambda: memoryview(bytearray(limits.MIB)))

    @property
    def is_short(self) -> bool:
        return self.requests.is_short or self.decoded.is_short

    def release(self, size: int, decoded_size: int) -> None:
        self.requests.release(size)
        self.decoded.release(decoded_size)


@attrs.define
class _Exchange:
    """An idle consumer sends the same two requests over and over, and gets the same answers."""

    content: bytes
    request: Request
    values: Values | None = None
    response: bytes = b""


class Connection:
    def __init__(self, sock: socket.socket, client: Client, services: Services) -> None:
        self.client = client
        self._services = services
        self._channel = Channel(
            sock, client, services.scratch, services.responses, services.runtime.warn
        )
        self._sign_in: SignIn | None = None
        if users := services.users:
            self._sign_in = SignIn(users, services.runtime.in_thread, encrypted=bool(services.tls))
        self._producing: collections.deque[asyncio.Task[None]] = collections.deque()
        self._last: dict[int, _Exchange] = {}
        self._opened_at = steady()
        self._idle_since: float | None = self._opened_at
        """None while it is the server's turn."""
        self._holding_since: float | None = None
        """While it holds much memory for as long as its client likes."""
        self._started = self._stopping = False

    @property
    def signed_in(self) -> bool:
        return self._started and (self._sign_in is None or self._sign_in.done)

    async def run(self) -> None:
        try:
            await self._start()
            while not self._stopping:
                await self._serve_next()
        except ClientGone:
            pass
        except ProtocolError as error:
            self._warn(str(error))
        finally:
            await self._finish_producing(0)
            await self._channel.close()

    def stop(self) -> None:
        """Answer the Produce requests that are under way, and take no more."""
        self._stopping = True
        self.client.leave()

    def abort(self, reason: str | None) -> None:
        self._stopping = True
        self._channel.abort(reason)

    def check_time(self, now: float) -> None:
        services = self._services
        if not self.signed_in and now - self._opened_at > limits.SIGN_IN_SECONDS:
            self.abort("it has not signed in in time")
        elif self._idle_since is not None and now - self._idle_since > services.limits.idle_timeout:
            self.abort(None)
        elif now - (self._holding_since or now) > limits.STALLED_SECONDS and services.is_short:
            self.abort("its large request takes long, and the server needs the memory")

    async def _start(self) -> None:
        try:
            if tls := self._services.tls:
                await self._channel.start_tls(tls)
        except OSError as error:
            is_refusal = isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)
            reason = getattr(error, "reason", None) if is_refusal else "the client left"
            raise ProtocolError(f"the TLS handshake failed: {reason}") from None
        self._started = True

    async def _serve_next(self) -> None:
        channel, services = self._channel, self._services
        key, version, size = await self._next_header()
        produces, decoded_size = key == apis.PRODUCE.key, 0
        if self._producing:
            overlaps = produces and not services.is_short
            await self._finish_producing(_OVERLAPPING - 1 if overlaps else 0)
        if not services.requests.try_reserve(size):
            await services.requests.wait_to_reserve(size, self.client)
        try:
            self._hold(size)
            await channel.peek(SIZE.size + size)
            data = channel.take(size)
            self._holding_since = self._idle_since = None
            if key == apis.API_VERSIONS.key and version not in apis.API_VERSIONS.versions:
                values = {"error_code": Code.UNSUPPORTED_VERSION, "api_keys": _VERSIONS}
                channel.send(data[4:8], apis.API_VERSIONS.response.encode(0, values))
                return
            exchange = self._decode(key, data)
            needed = exchange.request.items * limits.DECODED_ITEM_BYTES
            if not services.decoded.try_reserve(needed):
                del exchange
                await services.decoded.wait_to_reserve(needed, self.client)
                exchange = self._decode(key, data)
            decoded_size = needed
            if produces:
                await self._produce(data[4:8], exchange.request, size, decoded_size)
                size = decoded_size = 0  # they stay reserved until it is stored
            else:
                self._hold(max(size, decoded_size) if key in _WAITING else 0)
                await self._answer(data[4:8], exchange)
        finally:
            services.release(size, decoded_size)
            self._holding_since, self._idle_since = None, steady()

    async def _next_header(self) -> tuple[int, int, int]:
        """The API key, version and size of a request that may be read."""
        buffer = await self._channel.peek(SIZE.size)
        size = self._checked_size(buffer)
        if len(buffer) < SIZE.size + _START_BYTES:
            await self._channel.peek(SIZE.size + _START_BYTES)
        key, version, _ = apis.peek(buffer[SIZE.size : SIZE.size + _START_BYTES])
        if not (self.signed_in or key in _BEFORE_SIGN_IN):
            raise ProtocolError("it has not signed in")
        if key != apis.PRODUCE.key and size > limits.OTHER_REQUEST_BYTES:
            raise ProtocolError(f"only Produce may have over {limits.OTHER_REQUEST_BYTES} bytes")
        return key, version, size

    def _hold(self, size: int) -> None:
        self._holding_since = steady() if size > limits.SMALL_BYTES else None

    def _checked_size(self, buffer: bytearray, least: int = _START_BYTES) -> int:
        size: int = SIZE.unpack_from(buffer)[0]
        most = self._services.limits.max_request_bytes
        if least <= size <= (most := most if self.signed_in else limits.SIGN_IN_REQUEST_BYTES):
            return size
        if buffer.startswith(_TLS_HELLO):
            raise ProtocolError("it speaks TLS, and the server has no certificate")
        raise ProtocolError(
            f"a request has {least} to {most} bytes, or this is not Kafka's protocol"
        )

    def _decode(self, key: int, data: bytes) -> _Exchange:
        content, last = data[:4] + data[8:] if key in _REPEATED else b"", self._last.get(key)
        if last is None or last.content != content:
            last = _Exchange(content, apis.decode_request(data))
            if key in _REPEATED and last.request.is_small:
                self._last[key] = last
        return last

    async def _answer(self, correlation_id: bytes, exchange: _Exchange) -> None:
        request = exchange.request
        if request.api in _SIGN_IN_APIS:
            await self._go_on_signing_in(correlation_id, request)
            return
        try:
            if request.api is apis.API_VERSIONS:
                values: Values = {"api_keys": _VERSIONS}
            else:
                values = await self._services.handlers[request.api](request, self.client)
        except KafkaError as error:
            if not request.api.has_error_code(request.version):
                raise ProtocolError(f"{request.api.name} failed: {error.message}") from None
            values = error.fields()
        response = exchange.response
        if values != exchange.values:
            response = request.api.encode_response(request.version, values)
            if len(response) < limits.SMALL_BYTES // 8:
                exchange.values, exchange.response = values, response
        self._channel.send(correlation_id, response)

    def _send(self, correlation_id: bytes, request: Request, values: Values) -> None:
        self._channel.send(correlation_id, request.api.encode_response(request.version, values))

    # Producing.

    async def _produce(self, correlation_id: bytes, request: Request, *reserved: int) -> None:
        stored = await self._services.produce.produce(request, self.client)
        before = self._producing[-1] if self._producing else None

        async def answer() -> None:
            nonlocal before
            try:
                values = await stored
                if before:
                    await before
            finally:
                before = None
                self._services.release(*reserved)
                self._producing.popleft()
            if request.body.acks:
                self._send(correlation_id, request, values)
            elif has_failed(values):  # only this tells the client to refresh its metadata
                self._channel.abort("a Produce request without acks has failed")

        self._producing.append(self._services.runtime.spawn(answer()))

    async def _finish_producing(self, left: int) -> None:
        while len(self._producing) > left:
            await asyncio.wait([self._producing[0]])

    # Signing in.

    async def _go_on_signing_in(self, correlation_id: bytes, request: Request) -> None:
        sign_in = self._sign_in
        values: dict[str, object] = {"mechanisms": sign_in.mechanisms if sign_in else []}
        try:
            if sign_in is None or sign_in.done:
                raise KafkaError(Code.ILLEGAL_SASL_STATE, "no sign-in is expected")
            if request.api is apis.SASL_HANDSHAKE:
                sign_in.choose(request.body.mechanism)
            else:
                values["auth_bytes"] = await sign_in.answer(request.body.auth_bytes)
        except KafkaError as error:
            self._send(correlation_id, request, values | error.fields())
            raise ProtocolError(f"sign-in failed: {error.message}") from None
        self._send(correlation_id, request, values)
        if request.api is apis.SASL_HANDSHAKE and request.version == 0:
            await self._exchange_bare_tokens(sign_in)

    async def _exchange_bare_tokens(self, sign_in: SignIn) -> None:
        while not sign_in.done:
            size = self._checked_size(await self._channel.peek(SIZE.size), least=0)
            await self._channel.peek(SIZE.size + size)
            try:
                self._channel.send(await sign_in.answer(self._channel.take(size)))
            except KafkaError as error:
                raise ProtocolError(f"sign-in failed: {error.message}") from None

    def _warn(self, reason: str) -> None:
        self._services.runtime.warn(f"closed a connection from {self.client.host}: {reason}")
