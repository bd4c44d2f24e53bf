"""A log's record in the catalog."""

import sys
from typing import Any, ClassVar, Literal

import msgspec
from msgspec.structs import replace

from kvlog_store.errors import unsupported
from kvlog_store.format.options import decode_options, encode_options
from kvlog_store.nats.table import Versioned
from kvlog_store.records import FORMAT_VERSION, Branch, BranchText, LogIdentity, StoredOptions
from kvlog_store.schemas import analysed

State = Literal["creating", "ready", "deleting", "deleted"]


class Listing(Versioned, frozen=True, kw_only=True):
    """What an entry of any version has."""

    newest: ClassVar[int] = sys.maxsize
    name: str
    state: str


@analysed
class Entry(Versioned, frozen=True, kw_only=True, omit_defaults=True):
    """One that could not be written back whole is not read at all."""

    newest: ClassVar[int] = FORMAT_VERSION
    name: str
    id: str
    """Names its streams. A copy has another."""
    state: State
    stored_options: dict[str, Any] = msgspec.field(name="options")
    log_id: str | None = None
    upgraded: bool = False
    branches: tuple[BranchText, ...] = ()
    standby: bool = False
    mirrored: str | None = None
    has_strays: bool = False
    spare: str | None = None
    """Names streams that are being filled, to take the place of the log's."""
    former: str | None = None
    """Names streams that are to be deleted."""

    @classmethod
    def new(cls, name: str, id: str, options: StoredOptions, identity: LogIdentity) -> "Entry":
        blank = cls(format=0, name=name, id=id, state="creating", stored_options={})
        return blank.changed(options, identity)

    @classmethod
    def check_readable(cls, data: bytes, where: str) -> None:
        where = f"log {msgspec.json.decode(data, type=_Named).name!r}"
        super().check_readable(data, where)
        if unknown := msgspec.json.decode(data).keys() - cls.__struct_encode_fields__:
            raise unsupported(where, f"the setting {min(unknown)!r}")
        decode_options(msgspec.json.decode(data, type=cls).stored_options, where)

    @property
    def options(self) -> StoredOptions:
        return decode_options(self.stored_options, f"log {self.name!r}")

    @property
    def identity(self) -> LogIdentity:
        return LogIdentity(
            format=self.format,
            id=self.log_id,
            upgraded=self.upgraded,
            branches=tuple(map(Branch.parse, self.branches)),
            standby=self.standby,
            mirrored=self.mirrored,
            has_strays=self.has_strays,
        )

    def changed(self, options: StoredOptions, identity: LogIdentity) -> "Entry":
        return replace(
            self,
            stored_options=encode_options(options),
            format=identity.format,
            log_id=identity.id,
            upgraded=identity.upgraded,
            branches=tuple(map(str, identity.branches)),
            standby=identity.standby,
            mirrored=identity.mirrored,
            has_strays=identity.has_strays,
        )

    def in_state(self, state: State) -> "Entry":
        return replace(self, state=state)


class _Named(msgspec.Struct):
    name: str = ""
