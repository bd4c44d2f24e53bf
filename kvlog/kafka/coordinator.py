"""The requests of a group's members: joining, heartbeats, leaving, and offsets."""

import asyncio
import contextlib
import random

from kvlog.aio.threads import wake
from kvlog.kafka import markers
from kvlog.kafka.client import Client, ClientGone
from kvlog.kafka.group import Answer, Member, State
from kvlog.kafka.groups import ActiveGroup, Groups
from kvlog.kafka.markers import MarkerClaim, MarkerInUse
from kvlog.kafka.protocol.apis import NODE_ID, SUBSCRIPTION, Request
from kvlog.kafka.protocol.batches import NO_TRANSACTIONS
from kvlog.kafka.protocol.errors import Code, KafkaError, ProtocolError
from kvlog.kafka.protocol.schema import Decoded, Input, Values
from kvlog.kafka.runtime import Runtime
from kvlog.kafka.topics import Found, Topic, Topics
from kvlog_store.errors import KvlogError

_SESSION_TIMEOUTS_MS = range(100, 30 * 60 * 1000 + 1)
_CLAIM_TRIES = 10
_CLAIM_PAUSE_SECONDS = 0.2
_ITEM_BYTES = 128
"""About what a protocol or a topic's name costs in memory, beside its own bytes."""


class CoordinatorApi:
    def __init__(self, topics: Topics, groups: Groups, runtime: Runtime) -> None:
        self._topics = topics
        self._groups = groups
        self._runtime = runtime

    async def find_coordinator(self, request: Request, client: Client) -> Values:
        if request.body.key_type != 0:
            self._runtime.warn("a client has asked for Kafka transactions, which kvlog lacks")
            raise KafkaError(*NO_TRANSACTIONS)
        host, port = client.server_address
        return {"node_id": NODE_ID, "host": host, "port": port}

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
            return {"error_code": _for_member(error.code), "member_id": request.body.member_id}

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
        membership = self._groups.membership(request.body.group_id)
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

    async def offset_commit(self, request: Request, _: Client) -> Values:
        body = request.body
        offsets: dict[str, dict[int, int]] = {}
        for each in body.topics:
            given = {p.partition_index: p.committed_offset for p in each.partitions}
            offsets.setdefault(each.name, {}).update(given)
        try:
            async with self._groups.using(body.group_id) as group:
                _check_committer(group, body)
                found = await self._topics.find(offsets)
                codes = {n: await self._commit(group, found, n, offsets[n]) for n in offsets}
        except KafkaError as error:
            codes = {name: dict.fromkeys(lanes, error.code) for name, lanes in offsets.items()}
        topics = [
            {
                "name": name,
                "partitions": [{"partition_index": n, "error_code": c} for n, c in lanes.items()],
            }
            for name, lanes in codes.items()
        ]
        return {"topics": topics}

    async def _commit(
        self, group: ActiveGroup, found: Found, name: str, offsets: dict[int, int]
    ) -> dict[int, Code]:
        codes = dict.fromkeys(offsets, Code.UNKNOWN_TOPIC_OR_PARTITION)
        try:
            topic = found.topic(name)
            if valid := {lane: offset for lane, offset in offsets.items() if lane in topic.lanes}:
                lanes = topic.lanes if name in group.membership.topics else valid
                claim = await self._groups.claim(group, topic, lanes)
                codes |= await topic.run(_save, topic, claim, valid, writes=True)
        except MarkerInUse:  # as Kafka answers an outsider while a group has members
            return dict.fromkeys(offsets, Code.UNKNOWN_MEMBER_ID)
        except KafkaError as error:
            return dict.fromkeys(offsets, _for_commit(error.code))
        return codes

    async def offset_fetch(self, request: Request, _: Client) -> Values:
        body = request.body
        wanted = {each.name: each.partition_indexes for each in body.topics or ()}
        try:
            async with self._groups.using(body.group_id):
                topics = self._topics
                found = await (topics.find_all() if body.topics is None else topics.find(wanted))
                offsets = {
                    name: await _committed(found, name, body.group_id, wanted.get(name))
                    for name in found
                }
        except KafkaError as error:
            failure = {"error_code": _for_member(error.code)}
            return failure | {
                "topics": [_offsets(n, each, {}, failure) for n, each in wanted.items()]
            }
        wanted = wanted or {name: list(lanes) for name, lanes in offsets.items() if lanes}
        return {"topics": [_offsets(n, lanes, offsets[n], {}) for n, lanes in wanted.items()]}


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


def _check_committer(group: ActiveGroup, body: Decoded) -> None:
    """A consumer that picks its own partitions has no generation, and needs an empty group."""
    membership, generation = group.membership, body.generation_id_or_member_epoch
    if generation >= 0 or membership.members:
        membership.current(body.member_id, body.group_instance_id, generation)
        if membership.state is State.SYNCING:
            raise KafkaError(Code.REBALANCE_IN_PROGRESS)


def _save(topic: Topic, claim: MarkerClaim, offsets: dict[int, int]) -> dict[int, Code]:
    codes = dict.fromkeys(offsets, Code.NONE)
    for lane, offset in offsets.items():
        try:
            claim.commit(lane, offset)
        except KafkaError as error:
            codes[lane] = error.code
        except KvlogError as error:
            codes[lane] = _for_commit(topic.failure(error).code)
    return codes


async def _committed(
    found: Found, name: str, group: str, lanes: list[int] | None
) -> dict[int, int]:
    """An error must not pass for a lack of offsets, or the consumer would start somewhere else."""
    try:
        topic = found.topic(name)
        return await topic.run(markers.committed, topic, group, set(lanes or topic.lanes))
    except KafkaError as error:
        if error.code == Code.UNKNOWN_TOPIC_OR_PARTITION or lanes is None:
            return {}
        raise


def _offsets(name: str, lanes: list[int], offsets: dict[int, int], more: Values) -> Values:
    partitions = [
        {"partition_index": lane, "committed_offset": offsets.get(lane, -1), **more}
        for lane in lanes
    ]
    return {"name": name, "partitions": partitions}


def _for_commit(code: Code) -> Code:
    """Clients of a coordinator know no storage error, and would not try again."""
    return Code.COORDINATOR_NOT_AVAILABLE if code == Code.KAFKA_STORAGE_ERROR else code


def _for_member(code: Code) -> Code:
    if code == Code.POLICY_VIOLATION:
        return Code.GROUP_MAX_SIZE_REACHED
    return (
        Code.COORDINATOR_NOT_AVAILABLE
        if code == Code.UNKNOWN_TOPIC_OR_PARTITION
        else _for_commit(code)
    )
