"""Accepts connections, and ties the parts of one server together on its event loop."""

import asyncio
import socket
import ssl

import attrs

from kvlog.kafka import admin, limits, peers
from kvlog.kafka.client import Client
from kvlog.kafka.connection import Connection, Handler, Services
from kvlog.kafka.coordinator import CoordinatorApi
from kvlog.kafka.fetch import FetchApi
from kvlog.kafka.group_admin import GroupAdminApi
from kvlog.kafka.groups import Groups
from kvlog.kafka.limits import Limits
from kvlog.kafka.list_offsets import ListOffsetsApi
from kvlog.kafka.memory import RequestMemory, ResponseMemory
from kvlog.kafka.offsets import OffsetsApi
from kvlog.kafka.produce import ProduceApi
from kvlog.kafka.protocol import apis
from kvlog.kafka.runtime import Runtime
from kvlog.kafka.topics import Topics
from kvlog.kafka.users import Users
from kvlog.manager import LogManager
from kvlog_store.clock import steady

_SWEEP_SECONDS = 0.4


@attrs.frozen(kw_only=True)
class Settings:
    advertised_host: str | None
    """None stands for the address that each client has connected to."""
    advertised_port: int
    partitions: int
    auto_create: bool
    tls: ssl.SSLContext | None
    users: Users | None
    only_own_user: bool
    """Whether only this process's user and root may connect."""
    limits: Limits


class Server:
    """Made and run on one loop."""

    def __init__(self, manager: LogManager, settings: Settings) -> None:
        self._settings = settings
        self._connections: dict[Connection, None] = {}
        self._runtime = runtime = Runtime()
        self._topics = topics = Topics(manager, runtime, settings.limits.max_topics)
        self._groups = Groups(topics, runtime, settings.limits.max_groups)
        responses = ResponseMemory()
        produce = ProduceApi(topics, runtime, lambda: self._services.is_short)
        self._fetch = FetchApi(topics, runtime, responses.fetch_room)
        self._services: Services = Services(
            runtime=runtime,
            limits=settings.limits,
            tls=settings.tls,
            users=settings.users,
            handlers=self._handlers(produce),
            produce=produce,
            requests=RequestMemory(limits.ALL_REQUESTS_BYTES),
            decoded=RequestMemory(limits.ALL_DECODED_BYTES),
            responses=responses,
        )

    def _handlers(self, produce: ProduceApi) -> dict[apis.Api, Handler]:
        topics, settings = self._topics, self._settings
        manage = admin.AdminApi(
            topics, partitions=settings.partitions, auto_create=settings.auto_create
        )
        coordinator = CoordinatorApi(self._groups, self._runtime)
        offsets = OffsetsApi(topics, self._groups)
        groups = GroupAdminApi(topics, self._groups)
        return {
            apis.INIT_PRODUCER_ID: produce.init_producer_id,
            apis.FETCH: self._fetch.fetch,
            apis.LIST_OFFSETS: ListOffsetsApi(topics).list_offsets,
            apis.METADATA: manage.metadata,
            apis.CREATE_TOPICS: manage.create_topics,
            apis.DELETE_TOPICS: manage.delete_topics,
            apis.DELETE_RECORDS: manage.delete_records,
            apis.DESCRIBE_CONFIGS: manage.describe_configs,
            apis.ALTER_CONFIGS: manage.alter_configs,
            apis.INCREMENTAL_ALTER_CONFIGS: manage.alter_configs,
            apis.DESCRIBE_LOG_DIRS: manage.describe_log_dirs,
            apis.CREATE_PARTITIONS: admin.create_partitions,
            apis.DESCRIBE_ACLS: admin.describe_acls,
            apis.CREATE_ACLS: admin.create_acls,
            apis.DELETE_ACLS: admin.delete_acls,
            apis.FIND_COORDINATOR: coordinator.find_coordinator,
            apis.JOIN_GROUP: coordinator.join_group,
            apis.SYNC_GROUP: coordinator.sync_group,
            apis.HEARTBEAT: coordinator.heartbeat,
            apis.LEAVE_GROUP: coordinator.leave_group,
            apis.CONSUMER_GROUP_HEARTBEAT: coordinator.refuse_new_protocol,
            apis.SHARE_GROUP_HEARTBEAT: coordinator.refuse_new_protocol,
            apis.OFFSET_COMMIT: offsets.offset_commit,
            apis.OFFSET_FETCH: offsets.offset_fetch,
            apis.OFFSET_DELETE: groups.offset_delete,
            apis.LIST_GROUPS: groups.list_groups,
            apis.DESCRIBE_GROUPS: groups.describe_groups,
            apis.DELETE_GROUPS: groups.delete_groups,
        }

    async def run(self, listeners: list[socket.socket], stop: asyncio.Future[None]) -> None:
        """Until `stop` is done. What has been accepted is then stored and answered."""
        runtime = self._runtime
        endless = [*(runtime.spawn(self._accept(each)) for each in listeners)]
        endless.append(runtime.spawn(self._sweep()))
        runtime.spawn(self._groups.restore())
        try:
            await asyncio.wait([stop, *endless], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in endless:
                task.cancel()
            await asyncio.wait(endless)
            for listener in listeners:
                listener.close()
            runtime.is_stopping = True
            for connection in self._connections:
                connection.stop()
            await runtime.finish_tasks()
            await self._topics.close()
            runtime.close()
        for task in endless:
            if not task.cancelled():
                task.result()

    async def _accept(self, listener: socket.socket) -> None:
        kernel_tells = peers.kernel_tells(listener)
        while True:
            try:
                sock, (host, *_) = await self._runtime.loop.sock_accept(listener)
            except OSError as error:  # such as a lack of descriptors
                self._runtime.warn(f"cannot accept a connection: {error.strerror}")
                await asyncio.sleep(_SWEEP_SECONDS)
                continue
            if await self._may_connect(sock, kernel_tells) and self._make_room():
                settings = self._settings
                address = (
                    settings.advertised_host or sock.getsockname()[0],
                    settings.advertised_port,
                )
                connection = Connection(sock, Client(host, address), self._services)
                self._connections[connection] = None
                self._runtime.spawn(self._serve(connection))
            else:
                sock.close()
            await asyncio.sleep(0)  # an accept that need not wait does not yield

    async def _may_connect(self, sock: socket.socket, kernel_tells: bool) -> bool:
        if not self._settings.only_own_user:
            return True
        if kernel_tells:
            is_own = peers.is_own_by_kernel(sock)
        else:
            search = self._runtime.in_thread(lambda: peers.is_own_by_search(sock))
            is_own = await asyncio.shield(search)
        if not is_own:
            self._runtime.warn(
                "refused a client that is another user's, or has already closed its connection; "
                "to let other users in, give a users file (--users), or let anyone in (--insecure)"
            )
        return is_own

    def _make_room(self) -> bool:
        """Connections that do not sign in cannot keep others out."""
        if len(self._connections) < (most := self._settings.limits.max_connections):
            return True
        self._runtime.warn(f"the server has reached its limit of {most} connections")
        guarded = self._settings.users or self._settings.tls
        oldest = next((each for each in self._connections if guarded and not each.signed_in), None)
        if oldest:
            oldest.abort(None)
            del self._connections[oldest]
        return oldest is not None

    async def _serve(self, connection: Connection) -> None:
        try:
            await connection.run()
        finally:
            self._connections.pop(connection, None)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = steady()
            for connection in self._connections:
                connection.check_time(now)
            self._services.responses.check()
            self._groups.expire()
            self._fetch.readers.trim()
