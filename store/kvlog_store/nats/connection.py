"""The connection to one server of the cluster at a time.

It reconnects by itself, with a new client each time. nats-py's own reconnection gives up for good
on some errors, and sends what it had buffered long after the caller was told of a failure.

A refusal is a `ConfigError` at first. Once the same thing has worked, it is a fault that may pass.
"""

import asyncio
import contextlib
import random
import ssl
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from kvlog_store.clock import Deadline
from kvlog_store.diagnostics import nats_logger as logger
from kvlog_store.errors import ConfigError, StoreBusyError
from kvlog_store.nats.address import Address
from kvlog_store.nats.layout import DEFAULT_REPLICAS
from kvlog_store.nats.loop import LoopThread
from kvlog_store.nats.retry import NoResponders, RetryBudget, Unavailable

# Earlier servers let several writers win one compare-and-set.
OLDEST_SERVER = (2, 10, 27)
LEAST_MAX_PAYLOAD_BYTES = 64 * 1024

_RECONNECT_PAUSE_SECONDS = 0.2
_CLOSE_SECONDS = 1
_CONNECT_SECONDS = 2
_STALL_SECONDS = 10
_DEAF = 'subscription to "_inbox.'
_CLIENT_ERRORS = (OSError, nats.errors.Error)


class _Client(Client):
    """nats-py keeps only the server's first INFO. An account's `max_payload` is in a later one."""

    payload_limit = 0
    clustered = False
    site = ""

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        if info.get("max_payload", 0) > 0:
            self.payload_limit = info["max_payload"]
        self.clustered |= "cluster" in info
        self.site = info.get("cluster") or info.get("server_id", "")
        await super()._process_info(info, initial_connection)


class Listener:
    """A subscription that outlives reconnections. It misses what is sent in between."""

    def __init__(self, subject: str, handle: Callable[[Msg], Awaitable[None]]) -> None:
        self.subject = subject
        self._handle = handle
        self._subscription: Subscription | None = None

    async def attach(self, client: Client) -> None:
        with contextlib.suppress(*_CLIENT_ERRORS):
            self._subscription = await client.subscribe(self.subject, cb=self._handle)

    async def detach(self) -> None:
        if self._subscription is not None:
            with contextlib.suppress(*_CLIENT_ERRORS):
                await self._subscription.unsubscribe()


class Connection:
    def __init__(
        self,
        address: Address,
        *,
        answered_before: bool = False,
        stopping: Callable[[], bool] | None = None,
    ) -> None:
        """`stopping` is as for `open_store`."""
        self.address = address
        self._stopping = stopping
        self.thread = LoopThread()
        self.answered = answered_before
        """Until JetStream has answered the URL is in doubt, and its absence is not waited out."""
        self.connections = 0
        self.max_payload = LEAST_MAX_PAYLOAD_BYTES
        self.clustered = False
        self.site = ""
        """The cluster's name, or the id of a single server."""
        self.on_stall: Callable[[], None] = lambda: None
        """Called while a request has been failing for longer than an election takes."""
        self._client: _Client | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._failure: Exception = Unavailable("not connected yet")
        self._denials: set[str] = set()
        self._permitted: set[str] = set()
        """The kinds of request that have been answered."""
        self._listeners: set[Listener] = set()
        self._awaited: set[asyncio.Timeout] = set()

    @property
    def replicas(self) -> int:
        """Those of a new stream, as far as the server's greeting tells."""
        return self.address.replicas or (DEFAULT_REPLICAS if self.clustered else 1)

    def budget(self, seconds: float, check: Callable[[], None] = lambda: None) -> RetryBudget:
        """`check` raises if there is no point in another try."""

        def before_retry(failing_seconds: float) -> None:
            check()
            if self._stopping and (
                self._client is None or (failing_seconds > _CLOSE_SECONDS and self._stopping())
            ):
                raise StoreBusyError(f"{self.address.location} does not answer")
            if failing_seconds > _STALL_SECONDS:
                self.on_stall()

        return RetryBudget(seconds, self.address.location, before_retry)

    async def request(
        self, subject: str, payload: bytes, timeout: float, headers: dict[str, str] | None = None
    ) -> bytes:
        """Send once, and return the answer."""
        try:
            async with asyncio.timeout(timeout) as limit:
                client = await self._connected()
                self._awaited.add(limit)
                try:
                    answer = await client.request(subject, payload, timeout, headers=headers)
                finally:
                    self._awaited.discard(limit)
        except nats.errors.NoRespondersError as error:
            if not self.answered:
                raise ConfigError(f"JetStream is not enabled on {self.address.location}") from None
            raise NoResponders("the stream has no leader") from error
        except TimeoutError as error:
            await self._check_permitted(subject)
            if self._client is None or not self._client.is_connected:
                raise Unavailable("no server is connected") from error
            raise Unavailable("no answer; the cluster may have no leader or quorum") from error
        except _CLIENT_ERRORS as error:
            raise Unavailable(f"the connection broke: {error}") from error
        self.answered = True
        self._permitted.add(_kind_of(subject))
        if (task := asyncio.current_task()) is not None and task.cancelling():
            raise asyncio.CancelledError  # nats-py drops one that comes together with the answer
        return answer.data

    async def ask_all(self, subject: str, seconds: float) -> AsyncGenerator[bytes, None]:
        """The answers that come in time. It does not wait if nobody listens, or may be asked."""
        if (client := self._client) is None:
            return
        deadline = Deadline(seconds)
        with contextlib.suppress(*_CLIENT_ERRORS):
            inbox = await client.subscribe(client.new_inbox())
            try:
                await client.publish(subject, reply=inbox.subject)
                await client.flush(_CLOSE_SECONDS)
                while not (self._denial(f'"{subject.lower()}"') or deadline.passed()):
                    if not (answer := await inbox.next_msg(deadline.left_up_to(seconds))).data:
                        break
                    yield answer.data
            finally:
                await inbox.unsubscribe()

    async def hint(self, subject: str, payload: bytes) -> None:
        """Publish something that may be lost."""
        if self._client is not None:
            with contextlib.suppress(*_CLIENT_ERRORS):
                await self._client.publish(subject, payload)

    async def listen(self, subject: str, handle: Callable[[Msg], Awaitable[None]]) -> Listener:
        listener = Listener(subject, handle)
        self._listeners.add(listener)
        if self._client is not None:
            await listener.attach(self._client)
        return listener

    async def ignore(self, listener: Listener) -> None:
        self._listeners.discard(listener)
        await listener.detach()

    async def flush(self) -> None:
        """Give the server a moment to learn what is listened to."""
        if self._client is not None:
            with contextlib.suppress(*_CLIENT_ERRORS):
                await self._client.flush(_CLOSE_SECONDS)

    async def close(self) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
        if self._client is not None:
            await _discard(self._client)

    def _denial(self, *phrases: str) -> str | None:
        return next((said for said in self._denials if any(p in said for p in phrases)), None)

    async def _check_permitted(self, subject: str) -> None:
        if (denial := self._denial(_DEAF, f'publish to "{subject.lower()}"')) is None:
            return
        self._denials.discard(denial)
        if _DEAF in denial and self._client is not None:
            await _discard(self._client)  # only a new one subscribes again
        if self.answered if _DEAF in denial else _kind_of(subject) in self._permitted:
            raise Unavailable(denial)
        raise ConfigError(f"{self.address.location} refused: {denial}")

    async def _connected(self) -> Client:
        if self._client is None or not self._client.is_connected:
            if self._connecting is None or self._connecting.done():
                self._connecting = self.thread.spawn(self._connect())
            await asyncio.shield(self._connecting)
        if self._client is None:
            raise type(self._failure)(*self._failure.args) from self._failure.__cause__
        return self._client

    async def _connect(self) -> None:
        """Try each server once. Leaves a client, or the reason why there is none."""
        lost, self._client = self._client, None
        self._denials.clear()
        if lost is not None:
            logger.warning("lost the connection to %s; reconnecting", self.address.location)
            self.thread.spawn(_discard(lost))
        reasons: dict[str, str] = {}
        refusal: ConfigError | None = None
        for server in random.sample(self.address.servers, len(self.address.servers)):
            try:
                client = await self._connect_to(server)
            except ConfigError as error:
                refusal, reasons[server] = error, str(error)
            except _CLIENT_ERRORS as error:
                reasons[server] = str(error) or "no answer"
            else:
                self._client, self.max_payload = client, client.payload_limit
                self.clustered, self.site = client.clustered, client.site
                self.connections += 1
                for listener in list(self._listeners):
                    await listener.attach(client)
                return
        why = "; ".join(f"{server}: {reasons[server]}" for server in sorted(reasons))
        if self.answered:
            self._failure = Unavailable(f"no server can be reached ({why})")
            await asyncio.sleep(_RECONNECT_PAUSE_SECONDS)
        elif refusal is not None:
            self._failure = refusal
        else:
            if "no answer" in why and not self.address.tls_handshake_first:
                why += "; a server that waits for TLS needs tls_handshake_first=true"
            self._failure = StoreBusyError(f"cannot reach {self.address.location} ({why})")

    async def _connect_to(self, server: str) -> _Client:
        client = _Client()
        heard: list[Exception] = []

        async def on_error(error: Exception) -> None:
            heard[:] = heard or [error]
            if "permissions violation" in str(error):
                self._denials.add(str(error))

        async def on_closed() -> None:
            """No answer can come any more, so no request waits for one."""
            if client is self._client:
                for limit in self._awaited:
                    if not limit.expired():
                        limit.reschedule(0)

        try:
            await client.connect(
                f"nats://{server}",
                name="kvlog",
                error_cb=on_error,
                closed_cb=on_closed,
                allow_reconnect=False,
                # Together, these end `connect` after its first failure.
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                # A server that has vanished without a word is left after about six seconds.
                ping_interval=2,
                max_outstanding_pings=2,
                # Otherwise a large publish waits for the socket, and ignores its timeout.
                pending_size=0,
                connect_timeout=_CONNECT_SECONDS,
                tls=self.address.tls,
                tls_handshake_first=self.address.tls_handshake_first,
                **self.address.sign_in(),
            )
            await client.flush(_CONNECT_SECONDS)  # the second INFO follows the first PONG
            _check_server(client, server)
        except BaseException as error:
            await _discard(client)
            if not isinstance(error, _CLIENT_ERRORS):
                raise
            cause = heard[0] if heard else error
            raise (_refusal(cause, server) or cause) from None
        return client


def _kind_of(subject: str) -> str:
    """The subject without what names a log, a lane or a marker."""
    tokens = subject.split(".")
    if subject.startswith("$"):
        return ".".join(tokens[:-1])
    return tokens[2 if len(tokens) > 3 else 1]


def _refusal(error: Exception, server: str) -> ConfigError | None:
    """For a failure to connect that another try would repeat."""
    if "authorization violation" in str(error).lower():
        return ConfigError(f"{server} refused the user, password, token or credentials file")
    if isinstance(error, nats.errors.SecureConnWantedError):
        return ConfigError(f"the URL asks for TLS, which {server} does not offer")
    if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
        options = "tls_ca, tls_cert, tls_key and tls_handshake_first"
        return ConfigError(f"TLS with {server} failed; check {options}: {error}")
    return None


def _check_server(client: _Client, server: str) -> None:
    version = client.connected_server_version
    try:
        found = (version.major, version.minor, version.patch)
    except ValueError:
        raise ConfigError(f"{server} does not state a nats-server version") from None
    if found < OLDEST_SERVER:
        has, needs = (".".join(map(str, numbers)) for numbers in (found, OLDEST_SERVER))
        raise ConfigError(f"{server} runs nats-server {has}; kvlog needs {needs} or newer")
    if client.payload_limit < LEAST_MAX_PAYLOAD_BYTES:
        raise ConfigError(
            f"{server} gives this user a max_payload of {client.payload_limit} bytes; "
            f"kvlog needs at least {LEAST_MAX_PAYLOAD_BYTES}"
        )


async def _discard(client: Client) -> None:
    # A client that never finished connecting fails its own assertions.
    with contextlib.suppress(*_CLIENT_ERRORS, AssertionError):
        await asyncio.wait_for(client.close(), _CLOSE_SECONDS)
