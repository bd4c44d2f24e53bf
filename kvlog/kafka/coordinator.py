"""The requests of a group's members: joining, heartbeats and leaving."""

import asyncio
import contextlib
import random

from kvlog.aio.threads import wake
from kvlog.kafka.client import Client, ClientGone
from kvlog.kafka.group import Answer, Member, State
from kvlog.kafka.groups import Groups, for_member
from kvlog.kafka.markers import MarkerInUse
from kvlog.kafka.protocol.apis import CONSUMER_GROUP_HEARTBEAT, NODE_ID, SUBSCRIPTION, Request
from kvlog.kafka.protocol.batches import NO_TRANSACTIONS
from kvlog.kafka.protocol.errors import Code, KafkaError, ProtocolError
from kvlog.kafka.protocol.schema import Decoded, Input, Values
from kvlog.kafka.runtime import Runtime

_SESSION_TIMEOUTS_MS = range(100, 30 * 60 * 1000 + 1)
_CLAIM_TRIES = 10
_CLAIM_PAUSE_SECONDS = 0.2
_ITEM_BYTES = 128
"""About what a protocol or a topic's name costs in memory, beside its own bytes."""


class CoordinatorApi:
    def __init__(self, groups: Groups, runtime: Runtime) -> None:
        self._groups = groups
        self._runtime = runtime

    async def find_coordinator(self, request: Request, client: Client) -> Values:
        host, port = client.server_address
        answer: Values = {"node_id": NODE_ID, "host": host, "port": port}
        if request.body.key_type != 0:
            self._runtime.warn("a client has asked for Kafka transactions, which kvlog lacks")
            answer = KafkaError(*NO_TRANSACTIONS).fields()
        each = [{"key": key, **answer} for key in request.body.coordinator_keys]
        return {"coordinators": each, **answer}

    async def refuse_new_protocol(self, request: Request, _: Client) -> Values:
        problem = "kvlog has no share groups"
        if request.api is CONSUMER_GROUP_HEARTBEAT:
            problem = "kvlog has only the classic group protocol; set group.protocol=classic"
        self._runtime.warn(f"refused a consumer: {problem}")
        raise KafkaError(Code.UNSUPPORTED_VERSION, problem)

    async def join_group(self, request: Request, client: Client) -> Values:
        name, member = request.body.group_id, _member_of(request, client)
        try:
            return await client.wait(await self._join_when_free(name, member, client))
        except ClientGone:
            group = self._groups.active.get(name)
            # Its client never learns the id, and so would not even leave.
            unknown = not request.body.member_id and member.instance_id is None
            if unknown and group and member.id in group.membership.members:
                group.membership.remove([member])
                self._groups.tidy(name)
            raise
        except KafkaError as error:
            return {"error_code": for_member(error.code), "member_id": request.body.member_id}

    async def _join_when_free(self, name: str, member: Member, client: Client) -> Answer:
        for _ in range(_CLAIM_TRIES):
            with contextlib.suppress(MarkerInUse):
                async with self._groups.using(name) as group:
                    former = group.membership.former(member)
                    more = member.request_bytes - (former.request_bytes if former else 0)
                    self._groups.check_room(group.membership, None if former else member, more)
                    await self._groups.claim_topics(group, member.topics)
                    return group.membership.join(member)
            pause: asyncio.Future[None] = self._runtime.loop.create_future()
            self._runtime.loop.call_later(
                _CLAIM_PAUSE_SECONDS * random.uniform(0.5, 1), wake, pause
            )
            await client.wait(pause)
        self._runtime.warn(f"group {name!r} waits for the other readers of its marker to stop")
        raise KafkaError(Code.COORDINATOR_LOAD_IN_PROGRESS)

    async def sync_group(self, request: Request, client: Client) -> Values:
        body = request.body
        assignments = {each.member_id: each.assignment for each in body.assignments}
        async with self._groups.using(body.group_id) as group:
            membership, identity = group.membership, _identity(body)
            if membership.current(*identity).id == membership.leader:
                held = sum(len(member.assignment) for member in membership.members.values())
                self._groups.check_room(
                    membership, None, sum(map(len, assignments.values())) - held
                )
                try:  # the leader may know of a topic that was created after all had joined
                    await self._groups.claim_topics(group, membership.topics)
                except (MarkerInUse, KafkaError):
                    membership.rebalance()
            answer = membership.sync(membership.current(*identity), assignments)
        return await client.wait(answer)

    async def heartbeat(self, request: Request, _: Client) -> Values:
        membership = await self._groups.membership(request.body.group_id)
        membership.current(*_identity(request.body))
        return (
            {"error_code": Code.REBALANCE_IN_PROGRESS} if membership.state is State.JOINING else {}
        )

    async def leave_group(self, request: Request, _: Client) -> Values:
        body, members = request.body, []
        async with self._groups.using(body.group_id) as group:
            if request.version < 3:
                group.membership.leave(body.member_id, None)
            for each in body.members:
                members.append(vars(each).copy())
                try:
                    group.membership.leave(each.member_id, each.group_instance_id)
                except KafkaError as error:
                    members[-1]["error_code"] = error.code
        return {"members": members}


def _member_of(request: Request, client: Client) -> Member:
    body = request.body
    if body.session_timeout_ms not in _SESSION_TIMEOUTS_MS:
        raise KafkaError(Code.INVALID_SESSION_TIMEOUT)
    protocols = {each.name: each.metadata for each in body.protocols}
    topics: set[str] = set()
    if body.protocol_type == "consumer" and protocols:
        with contextlib.suppress(ProtocolError):  # its markers are then claimed for each commit
            topics.update(SUBSCRIPTION.decode(0, Input(body.protocols[0].metadata)).topics)
    texts = body.group_instance_id or "", request.client_id, body.protocol_type, *protocols, *topics
    rebalance_ms = body.rebalance_timeout_ms
    return Member(
        id=body.member_id,
        instance_id=body.group_instance_id,
        client_id=request.client_id,
        client_host=f"/{client.host}",
        session_timeout=body.session_timeout_ms / 1000,
        rebalance_timeout=(body.session_timeout_ms if rebalance_ms < 0 else rebalance_ms) / 1000,
        protocol_type=body.protocol_type,
        protocols=protocols,
        topics=frozenset(topics),
        request_bytes=sum(len(each) + _ITEM_BYTES for each in (*texts, *protocols.values())),
    )


def _identity(body: Decoded) -> tuple[str, str | None, int]:
    return body.member_id, body.group_instance_id, body.generation_id
