"""Whether the servers sync each write, as a durable log needs.

Only the system account is told. So the URL must state it, and the statement is checked where that
account has exported the request for a server's JetStream settings.
"""

import asyncio
import contextlib

import msgspec

from kvlog_store.errors import ConfigError
from kvlog_store.nats.connection import Connection

_REQUEST = "$SYS.REQ.SERVER.PING.JSZ"
_PATIENCE_SECONDS = 1.0


class _Server(msgspec.Struct):
    name: str
    id: str
    cluster: str = ""


class _Settings(msgspec.Struct):
    sync_always: bool = False


class _Peers(msgspec.Struct):
    cluster_size: int = 1


class _JetStream(msgspec.Struct):
    disabled: bool = False
    config: _Settings = msgspec.field(default_factory=_Settings)
    meta_cluster: _Peers = msgspec.field(default_factory=_Peers)


class _Report(msgspec.Struct):
    server: _Server
    data: _JetStream


def not_durable(log: str, reason: str, remedy: str) -> ConfigError:
    return ConfigError(
        f"cannot add to the durable log {log!r}: {reason}. Either {remedy}, or give the log "
        "durable=False, and accept that a power cut can take confirmed messages"
    )


class Syncing:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._asking = asyncio.Lock()
        self._passed_on = 0
        """The number of the last connection on which no server contradicted the URL."""

    def check_stated(self, log: str) -> None:
        if not self._connection.address.sync_always:
            raise not_durable(
                log,
                "by default a NATS server syncs only every two minutes",
                "set `sync_interval: always` on the servers and add sync=always to the URL",
            )

    async def check(self, log: str) -> None:
        self.check_stated(log)
        if self._passed_on == self._connection.connections:
            return
        async with self._asking:
            if self._passed_on == (number := self._connection.connections):
                return
            if server := await self._find_server_without():
                raise not_durable(
                    log,
                    f"the URL has sync=always, but server {server!r} reports another setting",
                    "set `sync_interval: always` on every server",
                )
            self._passed_on = number

    async def _find_server_without(self) -> str | None:
        heard = 0
        async with contextlib.aclosing(
            self._connection.ask_all(_REQUEST, _PATIENCE_SECONDS)
        ) as answers:
            async for answer in answers:
                try:
                    report = msgspec.json.decode(answer, type=_Report)
                except msgspec.DecodeError:
                    continue
                server, jetstream = report.server, report.data
                if jetstream.disabled:
                    continue
                # The servers of other clusters and leaf nodes answer too.
                near = (server.cluster or server.id) == self._connection.site
                if near and not jetstream.config.sync_always:
                    return server.name
                if (heard := heard + near) >= jetstream.meta_cluster.cluster_size:
                    break
        return None
