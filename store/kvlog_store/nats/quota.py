"""The sizes of streams in an account with `max_bytes_required`. Pure functions, no I/O.

There a stream reserves its room when it is created. It is never resized: an update has no
compare-and-set, and one that came late would make the server drop messages.
"""

import math
from typing import Any

from kvlog_store.nats.answers import Allowance

_MIB = 1024 * 1024
LEAST_BYTES = _MIB
# For an account without a limit, since a client is not told the server's.
_ASSUMED_BYTES = 4096 * _MIB


def room_in(allowance: Allowance) -> int:
    return _ASSUMED_BYTES if allowance.unreserved == math.inf else int(allowance.unreserved)


def sized(config: dict[str, Any], room: int, lanes: int, allowance: Allowance) -> dict[str, Any]:
    """A log's lanes share a quarter of the room. A stream of records takes a 256th."""
    size = room // 256 if "max_msgs_per_subject" in config else room // 4 // lanes
    size = int(min(max(size, LEAST_BYTES), allowance.of_a_stream))
    return {**config, "max_bytes": size, "discard": "new"}
