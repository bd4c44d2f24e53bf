"""What `copy` tells its caller."""

import attrs


@attrs.frozen(kw_only=True)
class CopyProgress:
    """How many of the messages that the destination lacked of a log have been copied."""

    log: str
    done: int
    total: int
    lag: float = 0.0
    """The age in seconds of the oldest message that it still lacks."""


@attrs.frozen(kw_only=True)
class CopiedLog:
    name: str
    """As in the source."""
    messages: int
    """Those that this run added to the destination."""
    missed: int = 0
    """Those that left the source before they could be copied."""
    markers: tuple[str, ...] = ()
    """Those that now stand where the source's stood."""
    notes: tuple[str, ...] = ()
    """Where the copy differs from the source, a sentence each."""
    keeps_cursors: bool = True
    """False if the destination was open, and so could not be given the source's id."""
    error: str | None = None
    """Why the copy of this log is not up to date, and what to do."""
    unsupported: str | None = None
    """The same, if that is because of what a newer kvlog has stored."""


@attrs.frozen(kw_only=True)
class CopyReport:
    logs: tuple[CopiedLog, ...]
    error: str | None = None
    """Why a follower could not find the source's logs when it stopped."""

    @property
    def messages(self) -> int:
        return sum(log.messages for log in self.logs)

    @property
    def ok(self) -> bool:
        """Whether every log was copied, with no message missed."""
        return not (self.error or any(log.error or log.missed for log in self.logs))
