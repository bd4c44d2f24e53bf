"""Listing, describing and deleting groups and offsets. Every marker counts as a group."""

import contextlib

from kvlog.kafka import markers
from kvlog.kafka.client import Client
from kvlog.kafka.group import Group, State
from kvlog.kafka.groups import ActiveGroup, Groups, for_commit
from kvlog.kafka.markers import MarkerInUse
from kvlog.kafka.offsets import with_codes
from kvlog.kafka.protocol.apis import Request
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.protocol.schema import Values
from kvlog.kafka.topics import Found, Topic, Topics

_CONSUMER = "consumer"


class GroupAdminApi:
    def __init__(self, topics: Topics, groups: Groups) -> None:
        self._topics = topics
        self._groups = groups

    async def list_groups(self, request: Request, _: Client) -> Values:
        stored, states = await self._markers(), set(map(str.lower, request.body.states_filter))
        active = [name for name, group in self._groups.active.items() if group.membership.members]
        groups = [await self._describe(name, stored) for name in sorted({*stored, *active})]
        wanted = (g for g in groups if not states or g.get("group_state", "").lower() in states)
        return {"groups": list(wanted)}

    async def describe_groups(self, request: Request, _: Client) -> Values:
        stored, names = await self._markers(), dict.fromkeys(request.body.groups)
        return {"groups": [await self._describe(name, stored) for name in names]}

    async def _describe(self, name: str, stored: dict[str, list[Topic]]) -> Values:
        active = self._groups.active.get(name)
        try:
            if active and active.membership.members:
                described = _describe(active.membership)
            elif name in stored:
                described = _describe_embedded(await _readers(name, stored[name]))
            else:
                described = {"group_state": "Dead"}
        except KafkaError:
            described = {"error_code": Code.COORDINATOR_NOT_AVAILABLE}
        return {"group_id": name, **described}

    async def delete_groups(self, request: Request, _: Client) -> Values:
        stored, results = await self._markers(), []
        for name in dict.fromkeys(request.body.groups_names):
            results.append({"group_id": name})
            try:
                async with self._groups.using(name) as group:
                    if group.membership.members or await _readers(name, stored.get(name, [])):
                        raise KafkaError(Code.NON_EMPTY_GROUP)
                    if name not in stored:
                        raise KafkaError(Code.GROUP_ID_NOT_FOUND)
                    for topic in stored[name]:
                        await topic.run(markers.delete, topic, name, writes=True)
            except KafkaError as error:
                results[-1]["error_code"] = error.code
        return {"results": results}

    async def offset_delete(self, request: Request, _: Client) -> Values:
        body, stored = request.body, await self._markers()
        wanted = {t.name: [each.partition_index for each in t.partitions] for t in body.topics}
        async with self._groups.using(body.group_id) as group:
            if not (group.membership.members or group.name in stored):
                raise KafkaError(Code.GROUP_ID_NOT_FOUND)
            if group.membership.protocol_type != _CONSUMER:
                raise KafkaError(Code.NON_EMPTY_GROUP)
            found = await self._topics.find(wanted)
            codes = {n: await self._forget(group, found, n, lanes) for n, lanes in wanted.items()}
        return {"topics": [with_codes(name, lanes) for name, lanes in codes.items()]}

    async def _forget(
        self, group: ActiveGroup, found: Found, name: str, lanes: list[int]
    ) -> dict[int, Code]:
        codes = dict.fromkeys(lanes, Code.UNKNOWN_TOPIC_OR_PARTITION)
        try:
            topic = found.topic(name)
            if name in group.membership.topics:
                raise MarkerInUse
            if valid := codes.keys() & topic.lanes:
                await self._groups.commit(group, topic, dict.fromkeys(valid))
        except MarkerInUse:
            return dict.fromkeys(lanes, Code.GROUP_SUBSCRIBED_TO_TOPIC)
        except KafkaError as error:
            return dict.fromkeys(lanes, for_commit(error.code))
        return codes | dict.fromkeys(valid, Code.NONE)

    async def _markers(self) -> dict[str, list[Topic]]:
        """The topics that have each. A topic that cannot be read is left out, with a warning."""
        found: dict[str, list[Topic]] = {}
        await self._groups.restored.wait()
        for topic in (await self._topics.find_all()).existing():
            with contextlib.suppress(KafkaError):
                for name in await topic.run(topic.log.marker_names):
                    found.setdefault(name, []).append(topic)
        return found


async def _readers(name: str, topics: list[Topic]) -> list[str]:
    return [
        each for topic in topics for each in await topic.run(markers.readers, topic, name) or ()
    ]


def _describe(group: Group) -> Values:
    protocol = group.protocol if group.state is State.STABLE else ""
    members = [
        {
            "member_id": member.id,
            "group_instance_id": member.instance_id,
            "client_id": member.client_id,
            "client_host": member.client_host,
            "member_metadata": member.protocols.get(protocol, b""),
            "member_assignment": member.assignment if protocol else b"",
        }
        for member in group.members.values()
    ]
    return {
        "group_state": group.state,
        "protocol_type": group.protocol_type,
        "protocol_data": protocol,
        "members": members,
    }


def _describe_embedded(readers: list[str]) -> Values:
    return {
        "group_state": State.STABLE if readers else State.EMPTY,
        "protocol_type": _CONSUMER,
        "members": [{"member_id": reader, "client_id": "kvlog"} for reader in readers],
    }
