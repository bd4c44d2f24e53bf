"""How the members of a marker share its lanes. Each works this out alone, with the same result."""

import collections
import os
import re
from collections.abc import Sequence

from kvlog_store.records import Member, StoredOptions


def new_member(label: str, partitions: frozenset[int]) -> Member:
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", label)[:48]
    return Member(id=f"{readable}-{os.getpid()}-{os.urandom(6).hex()}", partitions=partitions)


def share_lanes(members: Sequence[Member], shape: StoredOptions) -> dict[int, str]:
    """The member that should own each lane. A lane that nobody may read is left out."""
    willing = {
        lane: [member.id for member in members if lane // shape.buckets in member.partitions]
        for lane in range(shape.lanes)
    }
    load: collections.Counter[str] = collections.Counter()
    owners = {}
    # Lanes with the least choice go first, so that the others can even out the load.
    for lane in sorted(willing, key=lambda lane: len(willing[lane])):
        if willing[lane]:
            owners[lane] = min(willing[lane], key=lambda member: (load[member], member))
            load[owners[lane]] += 1
    return owners
