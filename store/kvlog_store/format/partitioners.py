"""A key's partition is its hash modulo the number of partitions. Stored logs depend on these."""

import functools
import struct
import zlib
from collections.abc import Callable

import xxhash

from kvlog_store.records import Partitioner

_MIX = 0x5BD1E995
_SEED = 0x9747B28C
_WORD = 0xFFFFFFFF
_REMEMBERED_KEY_BYTES = 128

hash_key = xxhash.xxh3_64_intdigest


def _murmur2(key: bytes) -> int:
    """32-bit MurmurHash2 with Kafka's seed, and without the sign bit, as Kafka's Java client."""
    whole = len(key) // 4
    digest = _SEED ^ len(key)
    for word in struct.unpack_from(f"<{whole}I", key):
        mixed = word * _MIX & _WORD
        digest = (digest * _MIX ^ (mixed ^ mixed >> 24) * _MIX) & _WORD
    if rest := key[4 * whole :]:
        digest = (digest ^ int.from_bytes(rest, "little")) * _MIX & _WORD
    digest = (digest ^ digest >> 13) * _MIX & _WORD
    return (digest ^ digest >> 15) & 0x7FFFFFFF


_remembered_murmur2 = functools.lru_cache(4096)(_murmur2)


def murmur2(key: bytes) -> int:
    return _murmur2(key) if len(key) > _REMEMBERED_KEY_BYTES else _remembered_murmur2(key)


HASHES: dict[Partitioner, Callable[[bytes], int]] = {
    "xxh3": hash_key,
    "murmur2": murmur2,
    "crc32": zlib.crc32,
}
