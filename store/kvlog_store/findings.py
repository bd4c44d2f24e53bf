"""What `verify` and `repair` say about one log."""

import datetime

import attrs

from kvlog_store.errors import CorruptionError


@attrs.frozen(kw_only=True)
class Finding:
    """Something that is wrong, or worth knowing. `file` and `page` say where, if that is known."""

    problem: str
    file: str | None = None
    page: int | None = None

    def __str__(self) -> str:
        return str(CorruptionError(self.problem, self.file, self.page))


def finding_of(error: CorruptionError) -> Finding:
    return Finding(problem=error.problem, file=error.file, page=error.page)


@attrs.frozen(kw_only=True)
class VerifiedLog:
    name: str
    messages: int
    """Those that were found intact."""
    damage: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    """Traces of a crash or of an earlier repair, which put no message at risk."""
    unsupported: str | None = None
    """What a newer kvlog has stored, which could not be checked. It is not damage."""

    @property
    def ok(self) -> bool:
        return not (self.damage or self.unsupported)


@attrs.frozen(kw_only=True)
class Loss:
    """A run of messages that a repair could not save."""

    partition: int
    bucket: int
    messages: int | None
    """None if nothing is left to tell how many there were, if any."""
    after: datetime.datetime | None
    """The time of the last message before them, if one is kept."""
    before: datetime.datetime | None
    """The time of the first message after them, if there is one."""


@attrs.frozen(kw_only=True)
class RepairedLog:
    name: str
    messages: int
    """Those that the log holds now."""
    damage: tuple[Finding, ...] = ()
    """What was wrong."""
    actions: tuple[str, ...] = ()
    """What was rebuilt or reset, a sentence each. With none, nothing was changed."""
    losses: tuple[Loss, ...] = ()
    originals: str | None = None
    """The folder that holds the replaced files as they were."""
    unsupported: str | None = None
    """What a newer kvlog has stored, which was left as it is."""

    @property
    def lost(self) -> int:
        """How many messages are known to be lost."""
        return sum(loss.messages or 0 for loss in self.losses)
