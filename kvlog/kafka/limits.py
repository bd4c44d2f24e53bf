"""What bounds the server's memory and time. The two kafka.md pages in docs/ state these."""

import attrs

KIB, MIB = 1024, 1024 * 1024

SIGN_IN_REQUEST_BYTES = 8 * KIB
SIGN_IN_SECONDS = 10.0
OTHER_REQUEST_BYTES = 1 * MIB
"""For any request but Produce."""
UNPACKED_BYTES = 64 * MIB
FETCH_BYTES = 8 * MIB
SMALL_BYTES = 64 * KIB
"""Any connection may hold this much. Whatever is larger counts towards the three totals below."""
ALL_REQUESTS_BYTES = 128 * MIB
ALL_DECODED_BYTES = 128 * MIB
DECODED_ITEM_BYTES = 1024
"""About what an item of a request's arrays takes, with its answer."""
ALL_RESPONSES_BYTES = 128 * MIB
STALLED_SECONDS = 2.0
"""How long a large request may be unfinished, or wait, while others need its room."""
BLOCKED_SECONDS = 600.0
"""The longest that a Produce request waits for room in a full log."""
PARTITIONS = 20_000
COMMIT_METADATA_CHARACTERS = 4096
MEMBERS = 10_000
ALL_MEMBERS_BYTES = 64 * MIB


@attrs.frozen(kw_only=True)
class Limits:
    """Those that users can change."""

    max_request_bytes: int = 16 * MIB
    max_connections: int = 1000
    max_topics: int = 1000
    max_groups: int = 1000
    idle_timeout: float = 600.0


DEFAULTS = Limits()
