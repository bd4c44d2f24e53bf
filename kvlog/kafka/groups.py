"""The groups that are in use, each with the markers that the server has claimed for it.

Whatever touches a group's markers holds the group's lock. So a member that takes over a partition
sees every commit that was accepted before.

A stable group's members are kept with its marker in its first topic, and so outlast the server.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping

import attrs

from kvlog.kafka import limits, markers
from kvlog.kafka.group import Group, Member, State
from kvlog.kafka.markers import Commit, MarkerClaim, MarkerInUse
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.runtime import Runtime
from kvlog.kafka.topics import Topic, Topics
from kvlog_readers.markers import check_marker_name
from kvlog_store.errors import ConfigError


@attrs.define(eq=False)
class ActiveGroup:
    name: str
    membership: Group = attrs.Factory(Group)
    claims: dict[Topic, MarkerClaim] = attrs.Factory(dict)
    lock: asyncio.Lock = attrs.Factory(asyncio.Lock)
    users: int = 0
    kept: object = None
    """The `edition` of the members that its marker has."""


class Groups:
    def __init__(self, topics: Topics, runtime: Runtime, max_groups: int) -> None:
        self.active: dict[str, ActiveGroup] = {}
        self._topics = topics
        self._runtime = runtime
        self._max_groups = max_groups
        self.restored = asyncio.Event()

    async def restore(self) -> None:
        """Take up what the last server has left. This also opens every topic."""
        left: dict[str, dict[Topic, bytes]] = {}
        try:
            with contextlib.suppress(KafkaError):
                for topic in (await self._topics.find_all()).existing():
                    with contextlib.suppress(KafkaError):
                        for name, members in (await topic.run(markers.left_behind, topic)).items():
                            left.setdefault(name, {})[topic] = members
            for name, snapshots in left.items():
                with contextlib.suppress(KafkaError, MarkerInUse):
                    await self._restore(name, snapshots)
        finally:
            self.restored.set()

    async def _restore(self, name: str, snapshots: dict[Topic, bytes]) -> None:
        """Two snapshots are from a server that died between them."""
        membership, found = Group(), list(filter(None, snapshots.values()))
        if len(found) == 1:
            membership.restore(found[0])
        async with self._holding(name) as group:
            await self.claim_topics(group, {*membership.topics, *(t.name for t in snapshots)})
            group.membership, group.kept = membership, membership.edition

    async def membership(self, name: str) -> Group:
        """For a request of one of its members."""
        await self.restored.wait()
        if (group := self.active.get(name)) is None:
            raise KafkaError(Code.UNKNOWN_MEMBER_ID)
        return group.membership

    @contextlib.asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[ActiveGroup]:
        try:
            check_marker_name(name)
        except ConfigError as error:
            raise KafkaError(Code.INVALID_GROUP_ID, str(error)) from None
        await self.restored.wait()
        async with self._holding(name) as group:
            yield group

    @contextlib.asynccontextmanager
    async def _holding(self, name: str) -> AsyncIterator[ActiveGroup]:
        """At the end, the claims that no member needs are given up."""
        group = self.active.get(name) or self.active.setdefault(name, ActiveGroup(name))
        group.users += 1
        try:
            async with group.lock:
                try:
                    yield group
                finally:
                    needed = group.membership.topics
                    for topic in [t for t in group.claims if t.gone or t.name not in needed]:
                        await _release(group, topic)
                    await _keep_members(group)
        finally:
            group.users -= 1
            if not (group.users or group.membership.members):
                del self.active[name]

    async def claim_topics(self, group: ActiveGroup, names: Iterable[str]) -> None:
        for topic in (await self._topics.find(names)).existing():
            await self.claim(group, topic, topic.lanes)

    async def claim(self, group: ActiveGroup, topic: Topic, lanes: Iterable[int]) -> MarkerClaim:
        """Raises `MarkerInUse`. For a topic that members subscribe to, give all its lanes."""
        if topic in group.claims and not group.claims[topic].held():
            await _release(group, topic)
        if topic not in group.claims:
            arguments = topic, group.name, lanes, self._max_groups
            group.claims[topic] = await topic.run(MarkerClaim, *arguments, writes=True)
        return group.claims[topic]

    async def commit(
        self, group: ActiveGroup, topic: Topic, commits: Mapping[int, Commit | None]
    ) -> None:
        """Raises `MarkerInUse`."""
        lanes = topic.lanes if topic.name in group.membership.topics else commits
        await topic.run((await self.claim(group, topic, lanes)).commit, commits, writes=True)

    def check_room(self, group: Group, member: Member | None, size: int) -> None:
        """For `size` more bytes, and for a new `member` if one is given."""
        groups = [each.membership for each in self.active.values() if each.membership.members]
        if member and not group.members and len(groups) >= self._max_groups:
            problem = f"{self._max_groups} groups with members"
        elif member and sum(len(each.members) for each in groups) >= limits.MEMBERS:
            problem = f"{limits.MEMBERS} members of groups"
        elif size > 0 and size + sum(g.size_bytes for g in groups) > limits.ALL_MEMBERS_BYTES:
            problem = f"{limits.ALL_MEMBERS_BYTES} bytes of subscriptions and assignments"
        else:
            return
        self._runtime.warn(f"the server has reached its limit of {problem}")
        raise KafkaError(Code.GROUP_MAX_SIZE_REACHED)

    def expire(self) -> None:
        """Called more than once a second."""
        for group in self.active.values():
            membership = group.membership
            lost = any(not (topic.gone or claim.held()) for topic, claim in group.claims.items())
            if lost and not group.users:  # embedded readers may have begun, so all must join anew
                membership.remove(list(membership.members.values()))
                self.tidy(group.name)
            elif any(topic.gone for topic in group.claims) and not group.users:
                membership.rebalance()  # if the log is still there, joining claims it again
                self.tidy(group.name)
            elif membership.expire():
                self.tidy(group.name)

    def tidy(self, name: str) -> None:
        """After members have gone."""

        async def pass_through() -> None:
            async with self.using(name):
                pass

        self._runtime.spawn(pass_through())


async def _release(group: ActiveGroup, topic: Topic) -> None:
    with contextlib.suppress(KafkaError):  # a topic that has gone closes its claims itself
        await topic.run(group.claims.pop(topic).release, writes=True)


async def _keep_members(group: ActiveGroup) -> None:
    """If that fails, they only have to join again after a restart."""
    membership = group.membership
    if membership.state is State.STABLE and group.kept != (edition := membership.edition):
        group.kept, snapshot = edition, membership.snapshot()
        for topic in sorted(group.claims, key=lambda topic: topic.name):
            if (claim := group.claims[topic]).members != snapshot:
                with contextlib.suppress(KafkaError):
                    await topic.run(claim.keep_members, snapshot, writes=True)
            snapshot = b""


def for_commit(code: Code) -> Code:
    """Clients of a coordinator know no storage error, and would not try again."""
    return Code.COORDINATOR_NOT_AVAILABLE if code == Code.KAFKA_STORAGE_ERROR else code


def for_member(code: Code) -> Code:
    if code == Code.POLICY_VIOLATION:
        return Code.GROUP_MAX_SIZE_REACHED
    is_unknown = code == Code.UNKNOWN_TOPIC_OR_PARTITION
    return Code.COORDINATOR_NOT_AVAILABLE if is_unknown else for_commit(code)
