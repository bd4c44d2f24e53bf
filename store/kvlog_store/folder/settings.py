"""`log.json`: a log's format version, name and stored options."""

import os

import msgspec
import xxhash

from kvlog_store.errors import CorruptionError, UnsupportedFormatError
from kvlog_store.folder import layout
from kvlog_store.fs import disk
from kvlog_store.records import FORMAT_VERSION, LogIdentity, StoredOptions

_LIMIT_BYTES = 64 * 1024


class _Versioned(msgspec.Struct):
    format: int


class Settings(_Versioned):
    name: str
    options: StoredOptions
    checksum: str
    id: str | None = None
    upgraded: bool = False

    @property
    def identity(self) -> LogIdentity:
        return LogIdentity(format=self.format, id=self.id, upgraded=self.upgraded)


def _checksum(fields: dict[str, object]) -> str:
    covered = {name: value for name, value in fields.items() if name != "checksum"}
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(covered, order="sorted"))


def _is_flipped(version: int, fields: dict[str, object]) -> bool:
    """Whether it is a known version's file with one bad bit, which no upgrade would cure."""
    return any(
        fields.get("checksum") == _checksum({**fields, "format": known})
        and (version ^ known).bit_count() == 1
        for known in range(1, FORMAT_VERSION + 1)
    )


def encode_settings(name: str, options: StoredOptions, identity: LogIdentity) -> bytes:
    stored = msgspec.to_builtins(options)
    fields = {"format": identity.format, "name": name, "options": stored}
    if identity.format == 1:
        del stored["partitioner"]
    else:
        fields |= {"id": identity.id, "upgraded": identity.upgraded}
    encoded = msgspec.json.encode({**fields, "checksum": _checksum(fields)})
    return msgspec.json.format(encoded) + b"\n"


def read_settings(log_folder: str) -> Settings:
    path = os.path.join(log_folder, layout.SETTINGS)
    try:
        data = disk.read_file(path, _LIMIT_BYTES)
        version = msgspec.json.decode(data, type=_Versioned).format
        fields = msgspec.json.decode(data)
        if version > FORMAT_VERSION and not _is_flipped(version, fields):
            raise UnsupportedFormatError(
                f"{log_folder} has format version {version}, and this kvlog reads up to "
                f"version {FORMAT_VERSION}; upgrade kvlog"
            )
        settings = msgspec.json.decode(data, type=Settings)
    except FileNotFoundError:
        raise CorruptionError("the file is missing", path) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptionError(f"not a log's settings: {error}", path) from error
    if settings.checksum != _checksum(fields):
        raise CorruptionError("the checksum is wrong", path)
    return settings
