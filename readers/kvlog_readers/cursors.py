"""`Cursor`: a place in a log, which users may keep as text."""

import base64
import binascii
from collections.abc import Sequence
from typing import Annotated, Any

import attrs
import msgspec
import xxhash

from kvlog_readers.messages import LogTag, Message, origin_of
from kvlog_store.errors import ConfigError
from kvlog_store.records import Branch, LogIdentity, StoredOptions, branch_at
from kvlog_store.schemas import analysed

_VERSION = 1
_ID_BYTES = 8
_CHECKSUM_BYTES = 4
_LONGEST_TEXT = 8192


@analysed
class _Fields(msgspec.Struct, array_like=True):
    version: int
    shape: int
    log_id: bytes | None
    offsets: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    epoch: int = 0
    branch: bytes | None = None


_decode = msgspec.msgpack.Decoder(_Fields).decode


def log_tag(name: str, shape: StoredOptions, identity: LogIdentity) -> LogTag:
    digest = xxhash.xxh32_intdigest(f"{shape.partitions} {shape.buckets} {name}".encode())
    return LogTag(digest, bytes.fromhex(identity.id)[:_ID_BYTES] if identity.id else None)


@attrs.frozen(repr=False)
class Cursor:
    """A place in one log. Get one from `Log.cursor`, `Consumer.cursor` or `Cursor.parse`."""

    _log: LogTag
    offsets: tuple[int, ...]
    """The next offset of each lane."""
    _epoch: int = attrs.field(default=0, eq=False)
    """In a compacted log, the `scan.epoch` at which its reader began."""
    _branch: str | None = None
    """The id of the last branch that it has passed."""

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        """Read what `str(cursor)` gave, or raise `ConfigError`."""
        if not isinstance(text, str):
            raise TypeError(f"a cursor's text is a str, not {type(text).__name__}")
        bare = text.strip()
        try:
            data = base64.urlsafe_b64decode(bare[:_LONGEST_TEXT] + "==")
            found = _decode(data[:-_CHECKSUM_BYTES])
            branch = found.branch.hex() if found.branch else None
            cursor = cls(LogTag(found.shape, found.log_id), found.offsets, found.epoch, branch)
            if str(cursor) == bare:
                return cursor
        except (ValueError, binascii.Error, msgspec.DecodeError):
            pass
        raise ConfigError(f"{text[:60]!r} is not a cursor; it may have been cut short or changed")

    def after(self, message: Message[Any]) -> "Cursor":
        """This cursor, with the message's lane just past that message."""
        if not isinstance(message, Message):
            raise TypeError(f"after takes a Message, not {type(message).__name__}")
        context = origin_of(message).context
        log, lane, branch = context.log, message.lane, self._branch
        if message.offset is None or log is None:
            raise ConfigError("the message is only staged, so it has no offset yet")
        own = self._log  # with the same id, one of the two may be from before the log grew
        if not (log.id == own.id if log.id and own.id else log.shape == own.shape):
            raise ConfigError("the message is of another log than the cursor")
        before = (self.offsets + (0,) * lane)[:lane]
        offsets = (*before, message.offset + 1, *self.offsets[lane + 1 :])
        began = 0 if any(self.offsets) else context.epoch
        if context.branches and is_in_history(self, context.branches):  # or it stays foreign
            branch = branch_id(context.branches, offsets)
        return Cursor(self._log, offsets, max(self._epoch, began), branch)

    def __str__(self) -> str:
        fields: list[object] = [_VERSION, self._log.shape, self._log.id, self.offsets]
        if self._branch:
            fields += self._epoch, bytes.fromhex(self._branch)
        elif self._epoch:
            fields.append(self._epoch)
        data = msgspec.msgpack.encode(fields)
        return base64.urlsafe_b64encode(data + xxhash.xxh32_digest(data)).rstrip(b"=").decode()

    def __repr__(self) -> str:
        return f"Cursor.parse({str(self)!r})"


def check_cursor(cursor: Cursor) -> Cursor:
    if not isinstance(cursor, Cursor):
        hint = "; read its text with Cursor.parse" if isinstance(cursor, str) else ""
        raise TypeError(f"a cursor is a Cursor, not {type(cursor).__name__}{hint}")
    return cursor


def branch_id(branches: Sequence[Branch], offsets: Sequence[int]) -> str | None:
    return branch.id if (branch := branch_at(branches, offsets)) else None


def is_in_history(cursor: Cursor, branches: Sequence[Branch]) -> bool:
    """Whether a log with these branches has the same messages before it as the cursor's had."""
    return cursor._branch == branch_id(branches, cursor.offsets)  # noqa: SLF001


def tag_of(cursor: Cursor) -> LogTag:
    return cursor._log  # noqa: SLF001


def epoch_of(cursor: Cursor) -> int:
    return cursor._epoch  # noqa: SLF001
