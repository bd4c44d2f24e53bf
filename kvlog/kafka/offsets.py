"""OffsetCommit and OffsetFetch."""

from kvlog.kafka import limits, markers
from kvlog.kafka.client import Client
from kvlog.kafka.group import State
from kvlog.kafka.groups import ActiveGroup, Groups, for_commit, for_member
from kvlog.kafka.markers import Commit, MarkerInUse
from kvlog.kafka.protocol.apis import Request
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.protocol.schema import Decoded, Values
from kvlog.kafka.topics import Found, Topics


class OffsetsApi:
    def __init__(self, topics: Topics, groups: Groups) -> None:
        self._topics = topics
        self._groups = groups

    async def offset_commit(self, request: Request, _: Client) -> Values:
        body = request.body
        commits: dict[str, dict[int, Commit]] = {}
        for each in body.topics:
            commits.setdefault(each.name, {}).update(
                (p.partition_index, Commit(p.committed_offset, p.committed_metadata or ""))
                for p in each.partitions
            )
        try:
            async with self._groups.using(body.group_id) as group:
                _check_committer(group, body)
                found = await self._topics.find(commits)
                codes = {n: await self._commit(group, found, n, commits[n]) for n in commits}
        except KafkaError as error:
            codes = {name: dict.fromkeys(lanes, error.code) for name, lanes in commits.items()}
        return {"topics": [with_codes(name, lanes) for name, lanes in codes.items()]}

    async def _commit(
        self, group: ActiveGroup, found: Found, name: str, commits: dict[int, Commit]
    ) -> dict[int, Code]:
        try:
            topic = found.topic(name)
            codes = {lane: _check(each, lane in topic.lanes) for lane, each in commits.items()}
            if valid := {lane: commits[lane] for lane, code in codes.items() if not code}:
                await self._groups.commit(group, topic, valid)
        except MarkerInUse:  # as Kafka answers an outsider while a group has members
            return dict.fromkeys(commits, Code.UNKNOWN_MEMBER_ID)
        except KafkaError as error:
            return dict.fromkeys(commits, for_commit(error.code))
        return codes

    async def offset_fetch(self, request: Request, _: Client) -> Values:
        if request.version < 8:
            return await self._offsets_of(request.body)
        groups = {each.group_id: each for each in request.body.groups}
        return {"groups": [{"group_id": n, **await self._offsets_of(g)} for n, g in groups.items()]}

    async def _offsets_of(self, asked: Decoded) -> Values:
        wanted = {each.name: each.partition_indexes for each in asked.topics or ()}
        try:
            async with self._groups.using(asked.group_id):
                topics = self._topics
                found = await (topics.find_all() if asked.topics is None else topics.find(wanted))
                commits = {
                    name: await _committed(found, name, asked.group_id, wanted.get(name))
                    for name in found
                }
        except KafkaError as error:
            failure = {"error_code": for_member(error.code)}
            return failure | {
                "topics": [_answer(n, each, {}, failure) for n, each in wanted.items()]
            }
        wanted = wanted or {name: list(lanes) for name, lanes in commits.items() if lanes}
        return {"topics": [_answer(n, lanes, commits[n], {}) for n, lanes in wanted.items()]}


def with_codes(topic: str, codes: dict[int, Code]) -> Values:
    partitions = [{"partition_index": lane, "error_code": code} for lane, code in codes.items()]
    return {"name": topic, "partitions": partitions}


def _check_committer(group: ActiveGroup, body: Decoded) -> None:
    """A consumer that picks its own partitions has no generation, and needs an empty group."""
    membership, generation = group.membership, body.generation_id_or_member_epoch
    if generation >= 0 or membership.members:
        membership.current(body.member_id, body.group_instance_id, generation)
        if membership.state is State.SYNCING:
            raise KafkaError(Code.REBALANCE_IN_PROGRESS)


def _check(commit: Commit, is_known: bool) -> Code:
    if not is_known:
        return Code.UNKNOWN_TOPIC_OR_PARTITION
    is_long = len(commit.metadata) > limits.COMMIT_METADATA_CHARACTERS
    return Code.OFFSET_METADATA_TOO_LARGE if is_long else Code.NONE


async def _committed(
    found: Found, name: str, group: str, lanes: list[int] | None
) -> dict[int, Commit]:
    """An error must not pass for a lack of offsets, or the consumer would start somewhere else."""
    try:
        topic = found.topic(name)
        return await topic.run(markers.committed, topic, group, set(lanes or topic.lanes))
    except KafkaError as error:
        if error.code == Code.UNKNOWN_TOPIC_OR_PARTITION or lanes is None:
            return {}
        raise


def _answer(name: str, lanes: list[int], commits: dict[int, Commit], more: Values) -> Values:
    pairs = ((lane, commits.get(lane, Commit())) for lane in dict.fromkeys(lanes))
    partitions = [
        {
            "partition_index": lane,
            "committed_offset": each.offset,
            "metadata": each.metadata,
            **more,
        }
        for lane, each in pairs
    ]
    return {"name": name, "partitions": partitions}
