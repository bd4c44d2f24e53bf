"""The offset of each key's newest message, in about 24 bytes a key however long the keys are."""

import array
import hashlib
import heapq
import struct
from collections.abc import Iterable

_EXACT_KEYS = 65_536
_EXACT_BYTES = 8 * 1024 * 1024
_RECORD = struct.Struct("16sQ")
_SHARDS = 256


class NewestOffsets:
    """Recent keys are kept as they are. The rest are known by a cryptographic hash of 128 bits."""

    def __init__(self) -> None:
        self._recent: dict[bytes | None, int] = {}
        self._shards: list[list[bytes]] = [[] for _ in range(_SHARDS)]
        """Each is in pieces, since buffers that grow side by side fragment the heap."""
        self._records = self._distinct = self._weight = 0

    def add(self, keys: Iterable[bytes | None], offsets: Iterable[int], weight: int) -> None:
        """Offsets rise from call to call. The keys have at most `weight` bytes."""
        known = len(self._recent)
        self._recent.update(zip(keys, offsets, strict=True))
        if len(self._recent) > known:
            self._weight += weight
        if len(self._recent) >= _EXACT_KEYS or self._weight >= _EXACT_BYTES:
            self._hash_recent()

    def finish(self) -> Iterable[int]:
        """Sorted. It is of no further use."""
        self._recent.pop(None, None)
        if not self._records:
            return sorted(self._recent.values())
        self._hash_recent()
        parts = []
        while self._shards:
            parts.append(array.array("Q", sorted(_newest(self._shards.pop()).values())))
        return heapq.merge(*parts)

    def _hash_recent(self) -> None:
        shards, pack, blake2s = self._shards, _RECORD.pack, hashlib.blake2s
        pieces = [bytearray() for _ in shards]
        for key, offset in self._recent.items():
            if key is not None:
                digest = blake2s(key).digest()
                pieces[digest[-1]] += pack(digest, offset)
        for shard, piece in zip(shards, pieces, strict=True):
            shard.append(bytes(piece))
        self._records += len(self._recent)
        self._recent, self._weight = {}, 0
        if self._records > max(self._distinct * 3 // 2, 32 * _EXACT_KEYS):
            self._distinct = 0
            for shard in shards:
                newest = _newest(shard)
                shard[:] = [b"".join(map(pack, newest, newest.values()))]
                self._distinct += len(newest)
            self._records = self._distinct


def _newest(shard: list[bytes]) -> dict[bytes, int]:
    return dict(_RECORD.iter_unpack(b"".join(shard)))
