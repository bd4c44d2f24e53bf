"""A topic's configuration in Kafka's terms, to and from a log's stored options."""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.options import check_options, check_together
from kvlog_store.errors import ConfigError
from kvlog_store.records import StoredOptions

POLICY = "cleanup.policy"
_RETENTION = ("retention.ms", "retention.bytes")
_COMPRESSIONS = {"producer": None, "uncompressed": None} | dict.fromkeys(
    ("gzip", "snappy", "lz4", "zstd"), "zstd"
)
FIXED = {
    "message.timestamp.type": "CreateTime",
    "min.compaction.lag.ms": "0",
    "min.insync.replicas": "1",
}
"""These can be given, but only with these values."""
_IGNORED = {
    "file.delete.delay.ms", "flush.messages", "flush.ms", "index.interval.bytes",
    "max.compaction.lag.ms", "max.message.bytes", "min.cleanable.dirty.ratio", "preallocate",
    "segment.bytes", "segment.index.bytes", "segment.jitter.ms", "segment.ms",
    "unclean.leader.election.enable",
}  # fmt: skip
"""They tune Kafka's own storage. Doing without them loses no record."""


def describe(options: StoredOptions) -> dict[str, str]:
    limit = options.keep_bytes
    if limit is None and options.max_bytes is not None and options.when_full == "drop_oldest":
        limit = options.max_bytes // options.lanes  # the nearest that Kafka has to it
    deletes = not options.compact or options.ttl is not None or limit is not None
    return {
        POLICY: ",".join(["compact"] * options.compact + ["delete"] * deletes),
        "compression.type": options.compression or "producer",
        "delete.retention.ms": str(round(options.tombstone_ttl * 1000)),
        "retention.bytes": "-1" if limit is None else str(limit),
        "retention.ms": "-1" if options.ttl is None else str(round(options.ttl * 1000)),
        **FIXED,
    }


DEFAULTS = describe(StoredOptions())


def changes(options: StoredOptions, given: Mapping[str, str | None]) -> dict[str, Any]:
    """The options to change, so that the log has these configs. None stands for the default."""
    for name in given.keys() - DEFAULTS.keys() - _IGNORED:
        raise _invalid(f"kvlog has no topic config {name[:100]!r}")
    old = describe(options)
    new = old | {
        name: DEFAULTS[name] if value is None else value.strip()
        for name, value in given.items()
        if name in DEFAULTS
    }
    for name, value in FIXED.items():
        if new[name] != value:
            raise _invalid(f"{name} can only be {value}")
    changed = _retention(options, old, new, policy_given=POLICY in given)
    if new["compression.type"] not in _COMPRESSIONS:
        raise _invalid(f"compression.type is one of {', '.join(_COMPRESSIONS)}")
    changed["compression"] = _COMPRESSIONS[new["compression.type"]]
    if new["delete.retention.ms"] != old["delete.retention.ms"]:
        changed["tombstone_ttl"] = _number(new, "delete.retention.ms", 0) / 1000
    changed = {name: value for name, value in changed.items() if value != getattr(options, name)}
    try:
        check_together(attrs.evolve(options, **check_options(changed)[0]))
    except ConfigError as error:
        raise _invalid(str(error)) from None
    return changed


def _retention(
    options: StoredOptions, old: dict[str, str], new: dict[str, str], *, policy_given: bool
) -> dict[str, Any]:
    policy = {word.strip() for word in new[POLICY].split(",")}
    if not policy <= {"compact", "delete"}:
        raise _invalid(f"{POLICY} is compact, delete, or both")
    ms, size = (_number(new, name, -1) for name in _RETENTION)
    if "delete" not in policy:  # Kafka then applies neither
        if not policy_given and max(ms, size) >= 0:
            raise _invalid(f"to limit a compacted topic, give {POLICY}=compact,delete as well")
        ms = size = -1
    changed: dict[str, Any] = {"compact": "compact" in policy}
    if str(ms) != old["retention.ms"]:
        changed["ttl"] = None if ms < 0 or ms >= _FOREVER_MS else max(ms, 1) / 1000
    if str(size) != old["retention.bytes"]:
        changed["keep_bytes"] = None if size < 0 else min(max(size, 1), 2**62)
        if options.when_full == "drop_oldest":
            changed |= {"max_bytes": None, "when_full": "refuse"}
    return changed


_FOREVER_MS = 100 * 365 * 86_400 * 1000
"""Some programs write the largest number in place of -1."""


def _number(configs: dict[str, str], name: str, least: int) -> int:
    if not re.fullmatch(r"-?[0-9]{1,19}", configs[name]) or int(configs[name]) < least:
        raise _invalid(f"{name} is a whole number from {least}")
    return int(configs[name])


def _invalid(problem: str) -> KafkaError:
    return KafkaError(Code.INVALID_CONFIG, problem)
