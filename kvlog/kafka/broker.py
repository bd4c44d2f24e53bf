"""`Broker`: a server in a thread of its own."""

import asyncio
import atexit
import contextlib
import os
import resource
import socket
from typing import Self

from kvlog.aio.threads import tell, wake
from kvlog.kafka import limits, network
from kvlog.kafka.limits import DEFAULTS, Limits
from kvlog.kafka.network import Path
from kvlog.kafka.server import Server, Settings
from kvlog.kafka.users import Users
from kvlog.kafka_traces import SERVER_LABEL
from kvlog.manager import LogManager
from kvlog.options import MAX_LANES, check_flag
from kvlog_readers.validation import Duration, Size, check_count, check_duration, check_size
from kvlog_store.clock import steady
from kvlog_store.threads import Flag, new_thread

_MOST = 1_000_000


class _Loop(asyncio.SelectorEventLoop):
    def time(self) -> float:
        """freezegun would stop the usual clock, and every wait with it."""
        return steady()


class Broker:
    """Serves the logs at `location` to Kafka clients, from now until `close`."""

    def __init__(
        self,
        location: Path,
        port: int = 0,
        *,
        host: str = "127.0.0.1",
        advertise: str | None = None,
        partitions: int = 1,
        auto_create: bool = True,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        users: Path | None = None,
        insecure: bool = False,
        max_request_bytes: Size = DEFAULTS.max_request_bytes,
        max_connections: int = DEFAULTS.max_connections,
        max_topics: int = DEFAULTS.max_topics,
        max_groups: int = DEFAULTS.max_groups,
        idle_timeout: Duration = DEFAULTS.idle_timeout,
    ) -> None:
        checked = Limits(
            max_request_bytes=check_size(
                max_request_bytes, "max_request_bytes", least=limits.KIB, most=limits.UNPACKED_BYTES
            ),
            max_connections=_affordable(
                check_count(max_connections, "max_connections", most=_MOST)
            ),
            max_topics=check_count(max_topics, "max_topics", most=_MOST),
            max_groups=check_count(max_groups, "max_groups", most=_MOST),
            idle_timeout=check_duration(idle_timeout, "idle_timeout", least=0.1),
        )
        check_count(port, "port", least=0, most=65_535)
        check_count(partitions, "partitions", most=MAX_LANES)
        check_flag(auto_create, "auto_create")
        named, named_port = (None, None) if advertise is None else network.parse_address(advertise)
        tls, known = network.tls_context(tls_cert, tls_key), None if users is None else Users(users)
        is_open = check_flag(insecure, "insecure") or known is not None
        with contextlib.ExitStack() as opened:
            listeners = network.listen(host, port, only_loopback=not is_open)
            for listener in listeners:
                opened.enter_context(listener)
            label = SERVER_LABEL + os.uname().nodename
            manager = opened.enter_context(LogManager(location, sender_id=label))
            manager.log_names()  # a location that cannot be used fails now, and not for each client
            bound, port = listeners[0].getsockname()[:2]
            everywhere = network.is_wildcard(bound)
            settings = Settings(
                advertised_host=named or (None if everywhere else host.strip("[]")),
                advertised_port=named_port or port,
                partitions=partitions,
                auto_create=auto_create,
                tls=tls,
                users=known,
                only_own_user=not is_open,
                limits=checked,
            )
            reachable = ("::1" if ":" in bound else "127.0.0.1") if everywhere else host.strip("[]")
            self.location = location
            self.bootstrap_servers = network.format_address(reachable, port)
            """The `host:port` at which clients on this machine reach it."""
            self._pid = os.getpid()
            self._ended = Flag()
            self._error: BaseException | None = None
            self._loop = _Loop()
            opened.callback(self._loop.close)
            self._stop: asyncio.Future[None] = self._loop.create_future()
            resources = opened.pop_all()
        self._thread = new_thread(
            "kvlog-kafka", lambda: self._run(manager, settings, listeners, resources)
        )
        self._thread.start()
        atexit.register(self.close)

    def wait(self, timeout: Duration | None = None) -> None:
        """Block until it is closed: a server's main loop. Raises `TimeoutError` after `timeout`."""
        if not self._ended.wait(None if timeout is None else check_duration(timeout, "timeout")):
            raise TimeoutError("the broker is still running")
        error, self._error = self._error, None
        if error:
            raise error

    def close(self) -> None:
        """Store and answer what has been accepted, and close the connections and the logs."""
        if os.getpid() == self._pid:  # a forked child leaves its parent's broker alone
            atexit.unregister(self.close)
            tell(self._loop, wake, self._stop)
            self.wait()
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Broker {self.bootstrap_servers}{' (closed)' if self._ended.is_set else ''}>"

    def _run(
        self,
        manager: LogManager,
        settings: Settings,
        listeners: list[socket.socket],
        resources: contextlib.ExitStack,
    ) -> None:
        async def serve() -> None:
            await Server(manager, settings).run(listeners, self._stop)

        try:
            with resources:
                self._loop.run_until_complete(serve())
        except BaseException as error:
            self._error = error
        finally:
            self._ended.set()


def _affordable(connections: int) -> int:
    """The logs need the other half of the descriptors."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return connections if descriptors < 0 else min(connections, descriptors // 2)
