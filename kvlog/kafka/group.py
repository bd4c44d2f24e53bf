"""The membership of one consumer group, by Kafka's classic protocol. It does no I/O.

A rebalance has two steps. All members join again, and learn the new generation. Then its leader
sends everyone's assignment, which the others wait for. The server never looks inside those, so any
assignor works, eager or cooperative.
"""

import asyncio
import collections
import enum
import uuid
from collections.abc import Callable

import attrs
import msgspec

from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.protocol.schema import Values
from kvlog_store.clock import steady

Answer = asyncio.Future[Values]


class State(enum.StrEnum):
    EMPTY = "Empty"
    JOINING = "PreparingRebalance"
    SYNCING = "CompletingRebalance"
    STABLE = "Stable"


@attrs.define(eq=False, kw_only=True)
class Member:
    id: str
    """Empty until it has joined."""
    instance_id: str | None
    """A static member has one. It keeps its assignment through a restart."""
    client_id: str
    client_host: str
    session_timeout: float
    rebalance_timeout: float
    protocol_type: str
    protocols: dict[str, bytes]
    """The metadata for each assignor that it has, the preferred one first."""
    topics: frozenset[str]
    request_bytes: int
    assignment: bytes = b""
    expires: float = 0.0
    awaiting: Answer | None = None
    """The answer to its join or sync, as the group's state says."""

    @property
    def waits(self) -> bool:
        return self.awaiting is not None and not self.awaiting.done()


class Group:
    def __init__(self, clock: Callable[[], float] = steady) -> None:
        self.members: dict[str, Member] = {}
        self.state = State.EMPTY
        self.generation = 0
        self.protocol = self.leader = ""
        self._clock = clock
        self._deadline = 0.0
        """That of the present step of a rebalance."""

    @property
    def protocol_type(self) -> str:
        return next((member.protocol_type for member in self.members.values()), "consumer")

    @property
    def topics(self) -> set[str]:
        return set().union(*(member.topics for member in self.members.values()))

    @property
    def size_bytes(self) -> int:
        return sum(each.request_bytes + len(each.assignment) for each in self.members.values())

    @property
    def edition(self) -> object:
        """It changes whenever the `snapshot` of a stable group does."""
        return self.generation, *self.members

    def snapshot(self) -> bytes:
        """Of a stable group."""
        lasting = attrs.filters.exclude("expires", "awaiting")
        members = [
            attrs.asdict(each, recurse=False, filter=lasting) for each in self.members.values()
        ]
        return msgspec.msgpack.encode((self.generation, self.protocol, self.leader, members))

    def restore(self, snapshot: bytes) -> None:
        """The members' sessions start now."""
        self.generation, self.protocol, self.leader, members = msgspec.msgpack.decode(snapshot)
        for fields in members:
            member = self.members[fields["id"]] = Member(**fields)
            member.topics = frozenset(member.topics)
            member.expires = self._clock() + member.session_timeout
        self.state = State.STABLE

    def former(self, member: Member) -> Member | None:
        """The member whose place a joining one takes. Raises if it cannot join."""
        former = self._find(member.id, member.instance_id) if member.id else None
        former = former or self._static(member.instance_id)
        others = [other for other in self.members.values() if other is not former]
        shared = set(member.protocols).intersection(*(other.protocols for other in others))
        if not shared or any(other.protocol_type != member.protocol_type for other in others):
            raise KafkaError(Code.INCONSISTENT_GROUP_PROTOCOL)
        return former

    def join(self, member: Member) -> Answer:
        former, leader, is_new = self.former(member), self.leader, not member.id
        member.id = member.id or f"{(member.instance_id or member.client_id)[:100]}-{uuid.uuid4()}"
        unchanged = False
        if former:
            code = Code.FENCED_INSTANCE_ID if is_new else Code.REBALANCE_IN_PROGRESS
            self._answer(former, {"error_code": code})
            del self.members[former.id]
            member.assignment, member.instance_id = former.assignment, former.instance_id
            if former.id == leader:
                self.leader = member.id
            if is_new:  # a static member is back. A leader is not told so, or it would assign anew
                unchanged = self.state is State.STABLE and member.topics == former.topics
                unchanged &= self.protocol in member.protocols
            elif list(member.protocols.items()) == list(former.protocols.items()):
                # It has missed the answer. But this is also how a leader asks for a rebalance.
                unchanged = self.state is State.SYNCING or (
                    self.state is State.STABLE and member.id != leader
                )
        self.members[member.id] = member
        member.expires = self._clock() + member.session_timeout
        if not unchanged:
            self.rebalance()
        answer = member.awaiting = asyncio.get_running_loop().create_future()
        if unchanged:
            self._answer(member, self._joined(member, leader))
        self._end_joining()
        return answer

    def sync(self, member: Member, assignments: dict[str, bytes]) -> Answer:
        if self.state is State.JOINING:
            raise KafkaError(Code.REBALANCE_IN_PROGRESS)
        self._answer(member, {"error_code": Code.REBALANCE_IN_PROGRESS})
        answer = member.awaiting = asyncio.get_running_loop().create_future()
        if self.state is State.STABLE:
            self._answer(member, {"assignment": member.assignment})
        elif member.id == self.leader:
            self.state = State.STABLE
            for each in self.members.values():
                each.assignment = assignments.get(each.id, b"")
                self._answer(each, {"assignment": each.assignment})
        return answer

    def current(self, member_id: str, instance_id: str | None, generation: int) -> Member:
        """The member, if it is of this generation. That counts as a heartbeat."""
        member = self._find(member_id, instance_id)
        if generation != self.generation:
            raise KafkaError(Code.ILLEGAL_GENERATION)
        member.expires = self._clock() + member.session_timeout
        return member

    def leave(self, member_id: str, instance_id: str | None) -> None:
        """An administrator names a static member by its instance id alone."""
        static = None if member_id else self._static(instance_id)
        self.remove([static or self._find(member_id, instance_id)])

    def remove(self, members: list[Member]) -> None:
        for member in members:
            self._answer(member, {"error_code": Code.UNKNOWN_MEMBER_ID})
            del self.members[member.id]
        self.rebalance()
        self._end_joining()

    def expire(self) -> bool:
        """Remove the members whose time is up, and say whether there were any."""
        now, late = self._clock(), []
        overdue = self.state in (State.JOINING, State.SYNCING) and now >= self._deadline
        for member in self.members.values():
            if member.waits:
                member.expires = now + member.session_timeout
            elif now >= member.expires or (
                overdue and (member.instance_id is None or self.state is State.SYNCING)
            ):
                late.append(member)
        if late:
            self.remove(late)
        elif overdue:
            self._end_joining()
        return bool(late)

    def rebalance(self) -> None:
        if self.state is not State.JOINING:
            for member in self.members.values():
                self._answer(member, {"error_code": Code.REBALANCE_IN_PROGRESS})
            self._begin(State.JOINING)

    def _end_joining(self) -> None:
        """Once all have joined. After the deadline, static members are not waited for."""
        if self.state is not State.JOINING:
            return
        if not self.members:
            self.state, self.protocol, self.leader = State.EMPTY, "", ""
            return
        overdue = self._clock() >= self._deadline
        members = self.members.values()
        joined = [member for member in members if member.waits]
        if not joined or not all(m.waits or (overdue and m.instance_id) for m in members):
            return
        shared = set(joined[0].protocols).intersection(*(member.protocols for member in members))
        votes = collections.Counter(next(filter(shared.__contains__, m.protocols)) for m in members)
        self.protocol = votes.most_common(1)[0][0]
        if self.members.get(self.leader) not in joined:
            self.leader = joined[0].id
        self.generation += 1
        self._begin(State.SYNCING)
        for member in joined:
            self._answer(member, self._joined(member, self.leader))

    def _begin(self, state: State) -> None:
        longest = max((member.rebalance_timeout for member in self.members.values()), default=0)
        self.state, self._deadline = state, self._clock() + longest

    def _joined(self, member: Member, leader: str) -> Values:
        members = [
            {
                "member_id": each.id,
                "group_instance_id": each.instance_id,
                "metadata": each.protocols[self.protocol],
            }
            for each in (self.members.values() if member.id == leader else ())
        ]
        return {
            "generation_id": self.generation,
            "protocol_name": self.protocol,
            "leader": leader,
            "member_id": member.id,
            "members": members,
        }

    def _answer(self, member: Member, values: Values) -> None:
        if member.awaiting and member.waits:
            member.awaiting.set_result(values)
            member.expires = self._clock() + member.session_timeout
        member.awaiting = None

    def _static(self, instance_id: str | None) -> Member | None:
        members = self.members.values() if instance_id is not None else ()
        return next((member for member in members if member.instance_id == instance_id), None)

    def _find(self, member_id: str, instance_id: str | None) -> Member:
        member = self.members.get(member_id)
        if member and instance_id in (None, member.instance_id):
            return member
        fenced = self._static(instance_id)
        raise KafkaError(Code.FENCED_INSTANCE_ID if fenced else Code.UNKNOWN_MEMBER_ID)
