"""The ways in which a file operation can go wrong."""

from typing import NamedTuple

READS = frozenset({"open", "pread", "size", "listdir", "map"})
NEEDS_ROOM = frozenset({"create", "pwrite", "truncate", "rename", "link", "mkdir", "sync"})
CHANGES = NEEDS_ROOM | {"unlink", "rmdir", "sync_folder"}
STORE = "store"  # into a mapping: it cannot fail, but the process can die there

# The operations that each kind of fault can hit.
FAULTS = {
    "ENOSPC": NEEDS_ROOM,
    "EIO": CHANGES | READS,
    "short write": frozenset({"pwrite"}),
    "death": CHANGES | {STORE},
    "failed sync, then death": frozenset({"sync"}),
}
DEATHS = ("death", "failed sync, then death")


class Fault(NamedTuple):
    kind: str
    operation: int
    for_good: bool = False
