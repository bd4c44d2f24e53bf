"""The requests that the server answers, with Kafka's names for their fields.

They have every version of Kafka 2.4, since some clients go by the release and do not ask. The later
ones are those without which @platformatic/kafka cannot work. Whole ranges are advertised, because
clients infer features from them: librdkafka does not compress unless Produce starts at 0.
"""

import struct

import attrs

from kvlog.kafka.protocol.errors import ProtocolError
from kvlog.kafka.protocol.schema import NEVER, NO_TAGS, Decoded, Input, Schema, Values

NODE_ID = 0
"""That of the one broker."""

_SMALL_BYTES = 2048
_START = struct.Struct(">hhi")
_CLIENT = Schema.parse("client_id?:string")
_TAGS = Schema.parse("", 0)
SUBSCRIPTION = Schema.parse("version:int16 topics:[string]")
"""How a member's metadata starts in a group of the protocol type `consumer`."""


@attrs.frozen(eq=False)
class Api:
    name: str
    key: int
    versions: range
    request: Schema
    response: Schema

    def has_error_code(self, version: int) -> bool:
        """Whether its response has one for the whole request."""
        return any(field.name == "error_code" for field in self.response.fields_of(version))

    def response_tags(self, version: int) -> bytes:
        """The end of its header. A client must be able to read that of any ApiVersions."""
        return NO_TAGS * (version >= self.response.flexible_from and self is not API_VERSIONS)

    def encode_response(self, version: int, values: Values) -> bytes:
        """What follows the correlation id."""
        return self.response.encode(version, values, self.response_tags(version))


@attrs.frozen
class Request:
    api: Api
    version: int
    client_id: str
    body: Decoded
    items: int
    """In all its arrays."""
    is_small: bool
    """Whether a connection may keep it, in case the same comes again."""


APIS: dict[int, Api] = {}


def peek(data: bytes | bytearray) -> tuple[int, int, int]:
    """A request's API key, version and correlation id."""
    if len(data) < _START.size:
        raise ProtocolError("the request is cut short")
    return _START.unpack_from(data)


def decode_request(data: bytes) -> Request:
    key, version, _ = peek(data)
    if (api := APIS.get(key)) is None:
        raise ProtocolError(f"it has asked for API {key}, which kvlog lacks")
    if version not in api.versions:
        problem = f"version {version} of API {api.name} is not supported"
        raise ProtocolError(f"{problem}; set the client's Kafka version to 2.4")
    source = Input(data, _START.size)
    client_id = _CLIENT.decode(0, source).client_id or ""
    if version >= api.request.flexible_from:
        _TAGS.decode(0, source)
    body = api.request.decode(version, source)
    return Request(api, version, client_id, body, source.items, len(data) <= _SMALL_BYTES)


def _api(name: str, key: int, last: int, flexible_from: int, request: str, response: str) -> Api:
    """Without any field, a request is not read."""
    schemas = (Schema.parse(text, flexible_from if text else NEVER) for text in (request, response))
    return APIS.setdefault(key, Api(name, key, range(last + 1), *schemas))


_ERROR = "error_code:int16 error_message?:string"
_UNKNOWN_OPERATIONS = "int32=-2147483648"
_RESOURCE = "resource_type:int8 resource_name:string"
_ACL = "principal:string host:string operation:int8 permission_type:int8"
_ACL_FILTER = """resource_type_filter:int8 resource_name_filter?:string pattern_type_filter@1:int8=3
    principal_filter?:string host_filter?:string operation:int8 permission_type:int8"""
_WANTED_OFFSETS = "[ name:string partition_indexes:[int32] ]"
_OFFSETS = """[ name:string partitions:[ partition_index:int32 committed_offset:int64=-1
    committed_leader_epoch@5:int32=-1 metadata:string error_code:int16 ] ]"""
_NEW_HEARTBEAT = f"""throttle_time_ms:int32 {_ERROR} member_id?:string member_epoch:int32
    heartbeat_interval_ms:int32 no_assignment:int8=-1"""

# Each has its name, its key, its last version, its first flexible one, its request and response.
# fmt: off
PRODUCE = _api("Produce", 0, 8, NEVER,
    """transactional_id?@3:string acks:int16 timeout_ms:int32
    topic_data:[ name:string partition_data:[ index:int32 records?:bytes ] ]""",
    """responses:[ name:string partition_responses:[
        index:int32 error_code:int16 base_offset:int64=-1 log_append_time_ms@2:int64=-1
        log_start_offset@5:int64=-1
        record_errors@8:[ batch_index:int32 batch_index_error_message?:string ]
        error_message?@8:string ] ]
    throttle_time_ms@1:int32""")
FETCH = _api("Fetch", 1, 12, 12,
    """replica_id:int32 max_wait_ms:int32 min_bytes:int32 max_bytes@3:int32 isolation_level@4:int8
    session_id@7:int32 session_epoch@7:int32=-1
    topics:[ topic:string partitions:[
        partition:int32 current_leader_epoch@9:int32=-1 fetch_offset:int64
        last_fetched_epoch@12:int32=-1 log_start_offset@5:int64=-1 partition_max_bytes:int32 ] ]
    forgotten_topics_data@7:[ topic:string partitions:[int32] ] rack_id@11:string""",
    """throttle_time_ms@1:int32 error_code@7:int16 session_id@7:int32
    responses:[ topic:string partitions:[
        partition_index:int32 error_code:int16 high_watermark:int64=-1 last_stable_offset@4:int64=-1
        log_start_offset@5:int64=-1 aborted_transactions@4:[ producer_id:int64 first_offset:int64 ]
        preferred_read_replica@11:int32=-1 records:bytes ] ]""")
LIST_OFFSETS = _api("ListOffsets", 2, 5, NEVER,
    """replica_id:int32 isolation_level@2:int8 topics:[ name:string partitions:[
        partition_index:int32 current_leader_epoch@4:int32=-1 timestamp:int64
        max_num_offsets@0-0:int32=1 ] ]""",
    """throttle_time_ms@2:int32 topics:[ name:string partitions:[
        partition_index:int32 error_code:int16 old_style_offsets@0-0:[int64]
        timestamp@1:int64=-1 offset@1:int64=-1 leader_epoch@4:int32=-1 ] ]""")
METADATA = _api("Metadata", 3, 9, 9,
    """topics?:[ name:string ] allow_auto_topic_creation@4:bool=1
    include_cluster_authorized_operations@8:bool include_topic_authorized_operations@8:bool""",
    f"""throttle_time_ms@3:int32 brokers:[ node_id:int32 host:string port:int32 rack?@1:string ]
    cluster_id?@2:string controller_id@1:int32
    topics:[ error_code:int16 name:string is_internal@1:bool
        partitions:[ error_code:int16 partition_index:int32 leader_id:int32 leader_epoch@7:int32=-1
            replica_nodes:[int32] isr_nodes:[int32] offline_replicas@5:[int32] ]
        topic_authorized_operations@8:{_UNKNOWN_OPERATIONS} ]
    cluster_authorized_operations@8:{_UNKNOWN_OPERATIONS}""")
OFFSET_COMMIT = _api("OffsetCommit", 8, 8, 8,
    """group_id:string generation_id_or_member_epoch@1:int32=-1 member_id@1:string
    group_instance_id?@7:string retention_time_ms@2-4:int64=-1
    topics:[ name:string partitions:[ partition_index:int32 committed_offset:int64
        committed_leader_epoch@6:int32=-1 commit_timestamp@1-1:int64=-1
        committed_metadata?:string ] ]""",
    """throttle_time_ms@3:int32
    topics:[ name:string partitions:[ partition_index:int32 error_code:int16 ] ]""")
OFFSET_FETCH = _api("OffsetFetch", 9, 8, 6,
    f"""group_id@0-7:string topics?@0-7:{_WANTED_OFFSETS}
    groups@8:[ group_id:string topics?:{_WANTED_OFFSETS} ] require_stable@7:bool""",
    f"""throttle_time_ms@3:int32 topics@0-7:{_OFFSETS} error_code@2-7:int16
    groups@8:[ group_id:string topics:{_OFFSETS} error_code:int16 ]""")
FIND_COORDINATOR = _api("FindCoordinator", 10, 4, 3,
    "key@0-3:string key_type@1:int8 coordinator_keys@4:[string]",
    f"""throttle_time_ms@1:int32 error_code@0-3:int16 error_message?@1-3:string
    node_id@0-3:int32=-1 host@0-3:string port@0-3:int32=-1
    coordinators@4:[ key:string node_id:int32=-1 host:string port:int32=-1 {_ERROR} ]""")
JOIN_GROUP = _api("JoinGroup", 11, 6, 6,
    """group_id:string session_timeout_ms:int32 rebalance_timeout_ms@1:int32=-1 member_id:string
    group_instance_id?@5:string protocol_type:string protocols:[ name:string metadata:bytes ]""",
    """throttle_time_ms@2:int32 error_code:int16 generation_id:int32=-1 protocol_name:string
    leader:string member_id:string
    members:[ member_id:string group_instance_id?@5:string metadata:bytes ]""")
HEARTBEAT = _api("Heartbeat", 12, 4, 4,
    "group_id:string generation_id:int32 member_id:string group_instance_id?@3:string",
    "throttle_time_ms@1:int32 error_code:int16")
LEAVE_GROUP = _api("LeaveGroup", 13, 4, 4,
    "group_id:string member_id@0-2:string members@3:[ member_id:string group_instance_id?:string ]",
    """throttle_time_ms@1:int32 error_code:int16
    members@3:[ member_id:string group_instance_id?:string error_code:int16 ]""")
SYNC_GROUP = _api("SyncGroup", 14, 4, 4,
    """group_id:string generation_id:int32 member_id:string group_instance_id?@3:string
    assignments:[ member_id:string assignment:bytes ]""",
    "throttle_time_ms@1:int32 error_code:int16 assignment:bytes")
DESCRIBE_GROUPS = _api("DescribeGroups", 15, 5, 5,
    "groups:[string] include_authorized_operations@3:bool",
    f"""throttle_time_ms@1:int32 groups:[
        error_code:int16 group_id:string group_state:string protocol_type:string
        protocol_data:string
        members:[ member_id:string group_instance_id?@4:string client_id:string client_host:string
            member_metadata:bytes member_assignment:bytes ]
        authorized_operations@3:{_UNKNOWN_OPERATIONS} ]""")
LIST_GROUPS = _api("ListGroups", 16, 4, 3,
    "states_filter@4:[string]",
    """throttle_time_ms@1:int32 error_code:int16
    groups:[ group_id:string protocol_type:string group_state@4:string ]""")
SASL_HANDSHAKE = _api("SaslHandshake", 17, 1, NEVER,
    "mechanism:string",
    "error_code:int16 mechanisms:[string]")
API_VERSIONS = _api("ApiVersions", 18, 3, 3,
    "client_software_name@3:string client_software_version@3:string",
    """error_code:int16 api_keys:[ api_key:int16 min_version:int16 max_version:int16 ]
    throttle_time_ms@1:int32""")
CREATE_TOPICS = _api("CreateTopics", 19, 7, 5,
    """topics:[ name:string num_partitions:int32 replication_factor:int16
        assignments:[ partition_index:int32 broker_ids:[int32] ]
        configs:[ name:string value?:string ] ]
    timeout_ms:int32 validate_only@1:bool""",
    """throttle_time_ms@2:int32 topics:[ name:string topic_id@7:uuid error_code:int16
        error_message?@1:string num_partitions@5:int32=-1 replication_factor@5:int16=-1
        configs@5:[ name:string value?:string read_only:bool config_source:int8=-1
            is_sensitive:bool ] ]""")
DELETE_TOPICS = _api("DeleteTopics", 20, 6, 4,
    "topics@6:[ name?:string topic_id:uuid ] topic_names@0-5:[string] timeout_ms:int32",
    """throttle_time_ms@1:int32
    responses:[ name?:string topic_id@6:uuid error_code:int16 error_message?@5:string ]""")
DELETE_RECORDS = _api("DeleteRecords", 21, 2, 2,
    "topics:[ name:string partitions:[ partition_index:int32 offset:int64 ] ] timeout_ms:int32",
    """throttle_time_ms:int32 topics:[ name:string
        partitions:[ partition_index:int32 low_watermark:int64=-1 error_code:int16 ] ]""")
INIT_PRODUCER_ID = _api("InitProducerId", 22, 4, 2,
    """transactional_id?:string transaction_timeout_ms:int32 producer_id@3:int64=-1
    producer_epoch@3:int16=-1""",
    "throttle_time_ms:int32 error_code:int16 producer_id:int64=-1 producer_epoch:int16=-1")
DESCRIBE_ACLS = _api("DescribeAcls", 29, 1, NEVER,
    _ACL_FILTER,
    f"""throttle_time_ms:int32 {_ERROR}
    resources:[ {_RESOURCE} pattern_type@1:int8=3 acls:[ {_ACL} ] ]""")
CREATE_ACLS = _api("CreateAcls", 30, 1, NEVER,
    f"creations:[ {_RESOURCE} resource_pattern_type@1:int8=3 {_ACL} ]",
    f"throttle_time_ms:int32 results:[ {_ERROR} ]")
DELETE_ACLS = _api("DeleteAcls", 31, 1, NEVER,
    f"filters:[ {_ACL_FILTER} ]",
    f"""throttle_time_ms:int32 filter_results:[ {_ERROR}
        matching_acls:[ {_ERROR} {_RESOURCE} pattern_type@1:int8=3 {_ACL} ] ]""")
DESCRIBE_CONFIGS = _api("DescribeConfigs", 32, 3, NEVER,
    f"""resources:[ {_RESOURCE} configuration_keys?:[string] ]
    include_synonyms@1:bool include_documentation@3:bool""",
    f"""throttle_time_ms:int32 results:[ {_ERROR} {_RESOURCE} configs:[
        name:string value?:string read_only:bool config_source@1:int8=-1 is_default@0-0:bool
        is_sensitive:bool synonyms@1:[ name:string value?:string source:int8 ]
        config_type@3:int8 documentation?@3:string ] ]""")
ALTER_CONFIGS = _api("AlterConfigs", 33, 2, 2,
    f"resources:[ {_RESOURCE} configs:[ name:string value?:string ] ] validate_only:bool",
    f"throttle_time_ms:int32 responses:[ {_ERROR} {_RESOURCE} ]")
DESCRIBE_LOG_DIRS = _api("DescribeLogDirs", 35, 2, 2,
    "topics?:[ topic:string partitions:[int32] ]",
    """throttle_time_ms:int32 results:[ error_code:int16 log_dir:string topics:[ name:string
        partitions:[ partition_index:int32 partition_size:int64 offset_lag:int64
            is_future_key:bool ] ] ]""")
SASL_AUTHENTICATE = _api("SaslAuthenticate", 36, 2, 2,
    "auth_bytes:bytes",
    f"{_ERROR} auth_bytes:bytes session_lifetime_ms@1:int64")
CREATE_PARTITIONS = _api("CreatePartitions", 37, 1, NEVER,
    """topics:[ name:string count:int32 assignments?:[ broker_ids:[int32] ] ]
    timeout_ms:int32 validate_only:bool""",
    f"throttle_time_ms:int32 results:[ name:string {_ERROR} ]")
DELETE_GROUPS = _api("DeleteGroups", 42, 2, 2,
    "groups_names:[string]",
    "throttle_time_ms:int32 results:[ group_id:string error_code:int16 ]")
INCREMENTAL_ALTER_CONFIGS = _api("IncrementalAlterConfigs", 44, 1, 1,
    f"""resources:[ {_RESOURCE} configs:[ name:string config_operation:int8 value?:string ] ]
    validate_only:bool""",
    f"throttle_time_ms:int32 responses:[ {_ERROR} {_RESOURCE} ]")
OFFSET_DELETE = _api("OffsetDelete", 47, 0, NEVER,
    "group_id:string topics:[ name:string partitions:[ partition_index:int32 ] ]",
    """error_code:int16 throttle_time_ms:int32
    topics:[ name:string partitions:[ partition_index:int32 error_code:int16 ] ]""")
# These are advertised only to be refused, since librdkafka would wait for them in silence.
CONSUMER_GROUP_HEARTBEAT = _api("ConsumerGroupHeartbeat", 68, 1, 0, "", _NEW_HEARTBEAT)
SHARE_GROUP_HEARTBEAT = _api("ShareGroupHeartbeat", 76, 1, 0, "", _NEW_HEARTBEAT)
# fmt: on
