"""What a reader says about a lane in its marker's `last_error`.

A marker's record has no fields for these, so they follow the error as text. A note names a message
by its offset alone, since its key may be erased.
"""

import datetime
import re

import attrs

from kvlog_store.clock import from_us, to_us
from kvlog_store.records import MAX_ERROR_BYTES

DIED = "the process ended while it was handling this message"

_RECOVERING = "[recovering]"
_STUCK = re.compile(r"\[stuck at (\d{1,19}) since ([-\dT:.]{23}Z)\]\Z", re.ASCII)


@attrs.frozen
class Stuck:
    offset: int
    since_us: int


@attrs.frozen
class Note:
    error: str | None = None
    stuck: Stuck | None = None
    """The message may be after the marker, which cannot be saved while a callback hangs."""
    recovering: bool = False
    """Whether the lane's jobs are those among which an earlier owner died."""

    @classmethod
    def parse(cls, text: str | None) -> "Note":
        if not text:
            return cls(text)
        rest, stuck = text, None
        if recovering := rest.endswith(_RECOVERING):
            rest = rest.removesuffix(_RECOVERING).removesuffix(" ")
        if (found := _STUCK.search(rest)) and (since_us := _parse_time(found[2])) is not None:
            rest, stuck = rest[: found.start()].removesuffix(" "), Stuck(int(found[1]), since_us)
        return cls(rest or None, stuck, recovering)

    def text(self) -> str | None:
        """At most `MAX_ERROR_BYTES`, for which the error is cut short."""
        parts = []
        if self.stuck:
            since = from_us(self.stuck.since_us).isoformat(timespec="milliseconds")
            parts.append(f"[stuck at {self.stuck.offset} since {since.removesuffix('+00:00')}Z]")
        if self.recovering:
            parts.append(_RECOVERING)
        if self.error:
            room = MAX_ERROR_BYTES - sum(len(part) + 1 for part in parts)
            parts.insert(0, self.error.encode()[:room].decode(errors="ignore"))
        return " ".join(parts) or None

    def stuck_at(self, offset: int) -> Stuck | None:
        return self.stuck if self.stuck and self.stuck.offset == offset else None


def _parse_time(text: str) -> int | None:
    try:
        return to_us(datetime.datetime.fromisoformat(text))
    except ValueError:
        return None
