"""Metadata, and the requests that create, describe, change, shorten and delete topics."""

import collections
import itertools
from collections.abc import Awaitable
from typing import Any

from kvlog.kafka import configs
from kvlog.kafka.client import Client
from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.apis import NODE_ID, Request
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.protocol.schema import Decoded, Values
from kvlog.kafka.topics import Found, Topic, Topics, check_topic_name
from kvlog.options import MAX_LANES
from kvlog_store.errors import ConfigError
from kvlog_store.records import StoredOptions

_CLUSTER_ID = "kvlog"
_TOPIC, _BROKER = 2, 4
_SET_FOR_TOPIC, _SET_FOR_BROKER, _DEFAULT = 1, 4, 5
_BOOLEAN, _STRING, _INT, _LONG, _LIST = 1, 2, 3, 5, 7
_TYPES = {"enable": _BOOLEAN, "ms": _LONG, "bytes": _LONG, "policy": _LIST}
_TYPES |= dict.fromkeys(("id", "factor", "partitions", "replicas"), _INT)
"""A config's, by the last word of its name."""
_TO_THE_END = -1
_SET, _DELETE, _APPEND, _SUBTRACT = range(4)
_NO_ACLS = KafkaError(Code.SECURITY_DISABLED, "kvlog has no ACLs").fields()
_NO_TOPIC_IDS = KafkaError(Code.UNKNOWN_TOPIC_ID, "kvlog's topics have no ids").fields()
_FIXED_PARTITIONS = KafkaError(Code.INVALID_PARTITIONS, "kvlog cannot add partitions").fields()
_ON_THIS_NODE = {"leader_id": NODE_ID, "replica_nodes": [NODE_ID], "isr_nodes": [NODE_ID]}


class AdminApi:
    def __init__(self, topics: Topics, *, partitions: int, auto_create: bool) -> None:
        self._topics = topics
        self._partitions = partitions
        self._auto_create = auto_create

    async def metadata(self, request: Request, client: Client) -> Values:
        body = request.body
        if body.topics is None or (request.version == 0 and not body.topics):
            found = await self._topics.find_all()
        else:
            found = await self._topics.find(each.name for each in body.topics)
            await self._create_missing(found, self._auto_create and body.allow_auto_topic_creation)
        host, port = client.server_address
        return {
            "brokers": [{"node_id": NODE_ID, "host": host, "port": port}],
            "cluster_id": _CLUSTER_ID,
            "controller_id": NODE_ID,
            "topics": [_metadata_of(name, topic) for name, topic in found.items()],
        }

    async def _create_missing(self, found: Found, allowed: bool) -> None:
        for name, topic in found.items():
            if isinstance(topic, KafkaError) and topic.code == Code.UNKNOWN_TOPIC_OR_PARTITION:
                try:
                    check_topic_name(name)
                    if allowed:
                        options = _new_options(self._partitions, {})
                        found[name] = await self._topics.create(name, options) or topic
                except KafkaError as error:
                    lost_race = error.code == Code.TOPIC_ALREADY_EXISTS
                    found[name] = (await self._topics.find([name]))[name] if lost_race else error

    async def create_topics(self, request: Request, _: Client) -> Values:
        body = request.body
        counts = collections.Counter(each.name for each in body.topics)
        await self._topics.find(counts)

        async def create(wanted: Decoded) -> Values:
            if counts[wanted.name] > 1:
                raise KafkaError(Code.INVALID_REQUEST, "the request names this topic twice")
            given = {config.name: config.value for config in wanted.configs}
            options = _new_options(self._partitions_of(wanted), given)
            await self._topics.create(wanted.name, options, only_check=body.validate_only)
            entries = _topic_configs(StoredOptions(**options))
            return {
                "num_partitions": options["partitions"],
                "replication_factor": 1,
                "configs": entries,
            }

        distinct = {each.name: each for each in body.topics}.items()
        return {"topics": [{"name": name, **await _outcome(create(t))} for name, t in distinct]}

    def _partitions_of(self, wanted: Decoded) -> int:
        count: int = self._partitions if wanted.num_partitions == -1 else wanted.num_partitions
        if wanted.assignments:
            count = len(wanted.assignments)
            placed = {each.partition_index: each.broker_ids for each in wanted.assignments}
            if placed != {lane: [NODE_ID] for lane in range(count)}:
                problem = f"each partition from 0 on has one replica, on broker {NODE_ID}"
                raise KafkaError(Code.INVALID_REPLICA_ASSIGNMENT, problem)
        if wanted.replication_factor not in (-1, 1):
            problem = "there is one broker, so the replication factor is 1"
            raise KafkaError(Code.INVALID_REPLICATION_FACTOR, problem)
        if not 1 <= count <= MAX_LANES:
            raise KafkaError(Code.INVALID_PARTITIONS, f"a topic has 1 to {MAX_LANES} partitions")
        return count

    async def delete_topics(self, request: Request, _: Client) -> Values:
        body = request.body
        names = [*body.topic_names, *(each.name for each in body.topics if each.name is not None)]
        by_id = [vars(each) | _NO_TOPIC_IDS for each in body.topics if each.name is None]
        found = await self._topics.find(names)

        async def delete(name: str) -> None:
            await self._topics.delete(found.topic(name))

        by_name = [{"name": name, **await _outcome(delete(name))} for name in found]
        return {"responses": by_name + by_id}

    async def delete_records(self, request: Request, _: Client) -> Values:
        found, topics = await self._topics.find(each.name for each in request.body.topics), []

        async def delete(name: str, wanted: Decoded) -> Values:
            topic = found.topic(name, lane := wanted.partition_index)
            return await topic.run(_delete_before, topic, lane, wanted.offset, writes=True)

        for each in request.body.topics:
            partitions = [vars(p) | await _outcome(delete(each.name, p)) for p in each.partitions]
            topics.append({"name": each.name, "partitions": partitions})
        return {"topics": topics}

    async def describe_configs(self, request: Request, client: Client) -> Values:
        resources = _distinct(request.body.resources)
        found = await self._find_resources(resources)

        async def describe(resource: Decoded) -> Values:
            if resource.resource_type == _BROKER:
                entries = self._broker_configs(client)
            else:
                topic = _topic_of(found, resource)
                entries = _topic_configs(await topic.run(topic.store.options))
            keys = resource.configuration_keys
            return {"configs": [entry for entry in entries if not keys or entry["name"] in keys]}

        return {"results": [_named(each) | await _outcome(describe(each)) for each in resources]}

    def _broker_configs(self, client: Client) -> list[Values]:
        values = {
            "advertised.listeners": "{}:{}".format(*client.server_address),
            "auto.create.topics.enable": str(self._auto_create).lower(),
            "broker.id": str(NODE_ID),
            "default.replication.factor": "1",
            "log.retention.ms": "-1",
            "num.partitions": str(self._partitions),
        }
        return [
            _entry(name, value, _SET_FOR_BROKER, read_only=True) for name, value in values.items()
        ]

    async def alter_configs(self, request: Request, _: Client) -> Values:
        """Both kinds. The older resets every config that it leaves out."""
        resources = _distinct(request.body.resources)
        found = await self._find_resources(resources)

        def change(topic: Topic, edits: list[Decoded]) -> None:
            options = topic.store.options()
            if request.api is apis.ALTER_CONFIGS:
                given = dict.fromkeys(configs.DEFAULTS) | {edit.name: edit.value for edit in edits}
            else:
                given = {edit.name: _edited(options, edit) for edit in edits}
            if (changes := configs.changes(options, given)) and not request.body.validate_only:
                try:
                    topic.log.configure(**changes)
                except ConfigError as error:
                    raise KafkaError(Code.INVALID_CONFIG, str(error)) from None

        async def alter(resource: Decoded) -> None:
            topic = _topic_of(found, resource)
            await topic.run(change, topic, resource.configs, writes=True)

        return {"responses": [_named(each) | await _outcome(alter(each)) for each in resources]}

    async def describe_log_dirs(self, request: Request, _: Client) -> Values:
        """The partitions' sizes. Clients are not told where the logs are."""
        wanted = {each.topic: each.partitions for each in request.body.topics or ()}
        every = request.body.topics is None
        found = await (self._topics.find_all() if every else self._topics.find(wanted))

        def sizes(topic: Topic) -> Values:
            lanes = set(topic.lanes).intersection(wanted.get(topic.name, topic.lanes))
            partitions = [
                {"partition_index": lane, "partition_size": topic.store.lane_info(lane).bytes}
                for lane in sorted(lanes)
            ]
            return {"partitions": partitions}

        topics = [{"name": t.name, **await _outcome(t.run(sizes, t))} for t in found.existing()]
        return {"results": [{"log_dir": _CLUSTER_ID, "topics": topics}]}

    async def _find_resources(self, resources: list[Decoded]) -> Found:
        names = (each.resource_name for each in resources if each.resource_type == _TOPIC)
        return await self._topics.find(names)


async def create_partitions(request: Request, _: Client) -> Values:
    return {"results": [{"name": each.name, **_FIXED_PARTITIONS} for each in request.body.topics]}


async def describe_acls(_request: Request, _: Client) -> Values:
    return _NO_ACLS


async def create_acls(request: Request, _: Client) -> Values:
    return {"results": [_NO_ACLS] * len(request.body.creations)}


async def delete_acls(request: Request, _: Client) -> Values:
    return {"filter_results": [_NO_ACLS] * len(request.body.filters)}


async def _outcome(work: Awaitable[Values | None]) -> dict[str, Any]:
    try:
        return dict(await work or {})
    except KafkaError as error:
        return error.fields()


def _delete_before(topic: Topic, lane: int, offset: int) -> Values:
    if "delete" not in configs.describe(topic.store.options())[configs.POLICY]:
        raise KafkaError(Code.POLICY_VIOLATION)
    end = topic.store.lane_info(lane, max(0, offset)).end
    if not _TO_THE_END <= offset <= end:
        raise KafkaError(Code.OFFSET_OUT_OF_RANGE)
    topic.opened.retention.remove_before(lane, end if offset == _TO_THE_END else offset)
    topic.watch.notice(lane)
    return {"low_watermark": topic.store.lane_info(lane).start}


def _metadata_of(name: str, topic: Topic | KafkaError) -> Values:
    if isinstance(topic, KafkaError):
        return {"name": name, "error_code": topic.code}
    partitions = [{"partition_index": lane, **_ON_THIS_NODE} for lane in topic.lanes]
    return {"name": name, "partitions": partitions}


def _new_options(partitions: int, given: dict[str, str | None]) -> dict[str, Any]:
    shape: dict[str, Any] = {"partitions": partitions, "partitioner": "murmur2"}
    return shape | configs.changes(StoredOptions(**shape), given)


def _distinct(resources: list[Decoded]) -> list[Decoded]:
    return list({(each.resource_type, each.resource_name): each for each in resources}.values())


def _named(resource: Decoded) -> dict[str, Any]:
    return {"resource_type": resource.resource_type, "resource_name": resource.resource_name}


def _topic_of(found: Found, resource: Decoded) -> Topic:
    if resource.resource_type != _TOPIC:
        raise KafkaError(Code.INVALID_REQUEST, "only a topic has configs that can be changed")
    return found.topic(resource.resource_name)


def _topic_configs(options: StoredOptions) -> list[Values]:
    def entry(name: str, value: str) -> Values:
        source = _DEFAULT if value == configs.DEFAULTS[name] else _SET_FOR_TOPIC
        return _entry(name, value, source, read_only=name in configs.FIXED)

    return list(itertools.starmap(entry, configs.describe(options).items()))


def _entry(name: str, value: str, source: int, *, read_only: bool) -> Values:
    return {
        "name": name,
        "value": value,
        "read_only": read_only,
        "is_default": source == _DEFAULT,
        "config_source": source,
        "config_type": _TYPES.get(name.rpartition(".")[2], _STRING),
    }


def _edited(options: StoredOptions, edit: Decoded) -> str | None:
    if edit.config_operation in (_SET, _DELETE):
        return edit.value if edit.config_operation == _SET else None
    if edit.config_operation not in (_APPEND, _SUBTRACT) or edit.name != configs.POLICY:
        raise KafkaError(Code.INVALID_CONFIG, f"only {configs.POLICY} is a list")
    old = set(configs.describe(options)[configs.POLICY].split(","))
    words = {word.strip() for word in (edit.value or "").split(",")}
    return ",".join(old | words if edit.config_operation == _APPEND else old - words)
