"""A client that sends single requests. kafka-python builds and reads its record batches."""

import contextlib
import itertools
import select
import socket
import ssl
import struct

from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.memory_records import MemoryRecords

from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.errors import Code
from kvlog.kafka.protocol.schema import Input

PASSWORD = "sésame, ouvre-toi"
LAST_OF_ITS_KIND = {apis.OFFSET_FETCH: 7, apis.FIND_COORDINATOR: 3, apis.DELETE_TOPICS: 5}
"""Later versions of these have another shape."""


def librdkafka(broker):
    """Settings for a client, which must stay quiet if it outlives its broker."""
    return {"bootstrap.servers": broker.bootstrap_servers, "log_level": 0}


def record(value=b"v", key=None, headers=(), timestamp=1000):
    return {"timestamp": timestamp, "key": key, "value": value, "headers": list(headers)}


def batch(*records, codec=0, producer=-1, epoch=0, sequence=0, transactional=False):
    """Each record is a value, or what `record` gives."""
    identity = (producer, epoch, sequence) if producer >= 0 else (-1, -1, -1)
    builder = DefaultRecordBatchBuilder(2, codec, transactional, *identity, 2**30)
    for offset, each in enumerate(records):
        builder.append(offset, **(each if isinstance(each, dict) else record(each)))
    return bytes(builder.build())


def batches_in(data):
    records = MemoryRecords(data)
    found = list(iter(records.next_batch, None))
    assert all(each.validate_crc() for each in found)
    return found


def records_in(data):
    return [each for found in batches_in(data) for each in found]


def encode(api, version, correlation_id=0, **values):
    header = struct.pack(">hhih", api.key, version, correlation_id, 4) + b"test"
    return (
        header
        + b"\0" * (version >= api.response.flexible_from)
        + api.request.encode(version, values)
    )


def subscription(*topics):
    return apis.SUBSCRIPTION.encode(0, {"topics": topics}) + struct.pack(">i", -1)


class Wire:
    def __init__(self, address, tls=None):
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host.strip("[]"), int(port)), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname=host)
        self._input = self.socket.makefile("rb")
        self._ids = itertools.count()
        self._sent = []

    def close(self):
        self._input.close()
        self.socket.close()

    def write(self, data):
        self.socket.sendall(struct.pack(">i", len(data)) + data)

    def read(self):
        """None once the server has closed the connection."""
        try:
            size = self._input.read(4)
            return self._input.read(int.from_bytes(size)) if size else None
        except ConnectionResetError:
            return None

    def bytes_until_closed(self):
        count = 0
        with contextlib.suppress(ConnectionResetError, ssl.SSLError):
            while data := self.socket.recv(2**20):
                count += len(data)
        return count

    def is_silent(self):
        return not select.select([self.socket], [], [], 0)[0]

    def send(self, api, version=None, **values):
        usual = min(api.versions[-1], LAST_OF_ITS_KIND.get(api, 99))
        version, number = usual if version is None else version, next(self._ids)
        self.write(encode(api, version, number, **values))
        if api is not apis.PRODUCE or values["acks"]:
            self._sent.append((api, version, number))

    def receive(self):
        (api, version, number), data = self._sent.pop(0), self.read()
        assert data is not None, "the connection was closed"
        answer = api.response.decode(
            version, source := Input(data, 4 + len(api.response_tags(version)))
        )
        assert (int.from_bytes(data[:4]), source.at) == (number, len(data))
        return answer

    def ask(self, api, version=None, **values):
        self.send(api, version, **values)
        return self.receive()

    def metadata(self, *names):
        topics = [{"name": name} for name in names] or None
        return {each.name: each for each in self.ask(apis.METADATA, topics=topics).topics}

    def create(self, name="t", partitions=1, configs=(), replicas=1, **more):
        configs = [{"name": key, "value": value} for key, value in dict(configs).items()]
        topic = {"name": name, "num_partitions": partitions, "replication_factor": replicas}
        return self.ask(apis.CREATE_TOPICS, topics=[topic | {"configs": configs}], **more).topics[0]

    def send_batches(self, batches, acks=-1, timeout_ms=0):
        """`batches` are by topic and partition."""
        topics = [
            {"name": name, "partition_data": [{"index": lane, "records": data}]}
            for (name, lane), data in batches.items()
        ]
        self.send(apis.PRODUCE, acks=acks, timeout_ms=timeout_ms, topic_data=topics)

    def produced(self):
        """For each partition, its offset or its error."""
        self.answers = [each.partition_responses[0] for each in self.receive().responses]
        return [
            Code(each.error_code).name if each.error_code else each.base_offset
            for each in self.answers
        ]

    def produce(self, data, topic="t", lane=0):
        self.send_batches({(topic, lane): data})
        return self.produced()[0]

    def producer_id(self):
        return self.ask(apis.INIT_PRODUCER_ID).producer_id

    def send_fetch(self, offsets, *, wait=0, least=1, most=2**30, each=2**30, version=None):
        topics = [
            {
                "topic": name,
                "partitions": [
                    {"partition": lane, "fetch_offset": at, "partition_max_bytes": each}
                ],
            }
            for (name, lane), at in offsets.items()
        ]
        self.send(
            apis.FETCH, version, max_wait_ms=wait, min_bytes=least, max_bytes=most, topics=topics
        )

    def fetched(self):
        return [each for topic in self.receive().responses for each in topic.partitions]

    def fetch(self, offset=0, topic="t", lane=0, **options):
        self.send_fetch({(topic, lane): offset}, **options)
        return self.fetched()[0]

    def values(self, offset=0, topic="t", lane=0):
        return [each.value for each in records_in(self.fetch(offset, topic, lane).records)]

    def offset_at(self, timestamp, topic="t", lane=0):
        topics = [
            {"name": topic, "partitions": [{"partition_index": lane, "timestamp": timestamp}]}
        ]
        return self.ask(apis.LIST_OFFSETS, topics=topics).topics[0].partitions[0]

    def send_join(self, group="g", topics=("t",), protocols=("range",), **more):
        offered = [{"name": name, "metadata": subscription(*topics)} for name in protocols]
        values = {"session_timeout_ms": 30_000, "rebalance_timeout_ms": 30_000} | more
        self.send(
            apis.JOIN_GROUP, group_id=group, protocol_type="consumer", protocols=offered, **values
        )

    def join(self, group="g", **more):
        """As the only member. Returns what names it in later requests."""
        self.send_join(group, **more)
        joined = self.receive()
        assert joined.error_code == 0, Code(joined.error_code)
        member = {"group_id": group, "member_id": joined.member_id}
        member["generation_id"] = joined.generation_id
        assert self.ask(apis.SYNC_GROUP, **member).error_code == 0
        return member

    def commit(self, offset, member=None, topic="t", lane=0, group="g", metadata=None):
        member = member or {"group_id": group, "generation_id": -1}
        partitions = [
            {"partition_index": lane, "committed_offset": offset, "committed_metadata": metadata}
        ]
        answer = self.ask(
            apis.OFFSET_COMMIT,
            generation_id_or_member_epoch=member["generation_id"],
            topics=[{"name": topic, "partitions": partitions}],
            **member,
        )
        return Code(answer.topics[0].partitions[0].error_code)

    def committed(self, lanes=(0,), topic="t", group="g"):
        topics = [{"name": topic, "partition_indexes": lanes}]
        answer = self.ask(apis.OFFSET_FETCH, group_id=group, topics=topics)
        assert answer.error_code == 0
        self.answers = answer.topics[0].partitions
        return [each.committed_offset for each in self.answers]

    def heartbeat(self, member):
        return Code(self.ask(apis.HEARTBEAT, **member).error_code)

    def leave(self, member):
        assert self.ask(apis.LEAVE_GROUP, 2, **member).error_code == 0
