"""`log.json`: a log's format version, id, name and stored options.

What has a wrong checksum is damage. What has a right one and is unknown here is a newer kvlog's.
"""

import contextlib
import os
from typing import Any

import attrs
import msgspec
import xxhash

from kvlog_store.errors import CorruptionError, UnsupportedFormatError, unsupported
from kvlog_store.folder import layout
from kvlog_store.format.options import decode_options, encode_options
from kvlog_store.fs import disk
from kvlog_store.fs.faults import is_full
from kvlog_store.records import FORMAT_VERSION, Branch, BranchText, LogIdentity, StoredOptions
from kvlog_store.schemas import analysed

_LIMIT_BYTES = 16 * 1024 * 1024


@attrs.frozen
class Settings:
    name: str
    options: StoredOptions
    identity: LogIdentity


@analysed
class _Fields(msgspec.Struct, forbid_unknown_fields=True):
    format: int
    name: str
    options: dict[str, Any]
    checksum: str
    id: str | None = None
    upgraded: bool = False
    branches: tuple[BranchText, ...] = ()
    standby: bool = False
    mirrored: str | None = None
    has_strays: bool = False


def encode_settings(name: str, options: StoredOptions, identity: LogIdentity) -> bytes:
    fields: dict[str, object] = {
        "format": identity.format,
        "id": identity.id,
        "upgraded": identity.upgraded,
        "name": name,
        "options": encode_options(options),
    }
    if identity.branches:
        fields["branches"] = list(map(str, identity.branches))
    if identity.has_strays:
        fields["has_strays"] = True
    if identity.standby:
        fields |= {"standby": True, "mirrored": identity.mirrored}
    encoded = msgspec.json.encode({**fields, "checksum": _checksum(fields)})
    return msgspec.json.format(encoded) + b"\n"


def save_settings(log_folder: str, data: bytes) -> None:
    """Durably and atomically. The caller holds the log's door."""
    path = os.path.join(log_folder, layout.SETTINGS)
    try:
        disk.replace_file(path, data, "settings")
    except OSError as error:
        if not is_full(error):
            raise
        # Without its indentation it fits in place of the old, and one sector is atomic.
        compact = msgspec.json.format(data, indent=-1)
        size = len(disk.read_file(path, disk.SECTOR_BYTES + 1))
        if not len(compact) <= size <= disk.SECTOR_BYTES:
            raise
        disk.overwrite_file(path, compact.ljust(size), "settings in place")


def read_settings(log_folder: str) -> Settings:
    path = os.path.join(log_folder, layout.SETTINGS)
    try:
        return decode_settings(_parse(read_text(log_folder), path), log_folder)
    except CorruptionError:  # `save_settings` may have been overwriting it
        return decode_settings(_parse(read_text(log_folder), path), log_folder)


def read_text(log_folder: str) -> bytes | None:
    return disk.read_or_none(os.path.join(log_folder, layout.SETTINGS), _LIMIT_BYTES)


def intact_fields(text: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(CorruptionError):
        if _is_intact(fields := _parse(text, "")):
            return fields
    return None


def decode_settings(fields: dict[str, Any], log_folder: str) -> Settings:
    version = fields.get("format")
    if isinstance(version, int) and version > FORMAT_VERSION and not _is_flipped(version, fields):
        raise newer_version(log_folder, version)
    if not _is_intact(fields):
        raise CorruptionError("the checksum is wrong", os.path.join(log_folder, layout.SETTINGS))
    try:
        found = msgspec.convert(fields, _Fields)
    except msgspec.ValidationError as error:
        raise unsupported(log_folder, f"settings of another kind ({error})") from None
    identity = LogIdentity(
        format=found.format,
        id=found.id,
        upgraded=found.upgraded,
        branches=tuple(map(Branch.parse, found.branches)),
        standby=found.standby,
        mirrored=found.mirrored,
        has_strays=found.has_strays,
    )
    return Settings(found.name, decode_options(found.options, log_folder), identity)


def newer_version(log_folder: str, version: int) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{log_folder} has format version {version}, and this kvlog reads up to "
        f"version {FORMAT_VERSION}; upgrade kvlog"
    )


def listed_name(log_folder: str) -> str:
    """A log's name, whatever its version. The folder's name holds it, or a hash that checks it."""
    stem = layout.log_stem(log_folder)
    if layout.is_plain(stem):
        return stem
    name = _parse(read_text(log_folder), os.path.join(log_folder, layout.SETTINGS)).get("name")
    if isinstance(name, str) and layout.entry_name(name) == stem:
        return name
    try:
        return read_settings(log_folder).name
    except UnsupportedFormatError:
        return stem


def _parse(text: bytes | None, path: str) -> dict[str, Any]:
    if text is None:
        raise CorruptionError("the file is missing", path)
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptionError(f"not a log's settings: {error}", path) from error


def _checksum(fields: dict[str, object]) -> str:
    covered = {name: value for name, value in fields.items() if name != "checksum"}
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(covered, order="sorted"))


def _is_intact(fields: dict[str, object]) -> bool:
    return fields.get("checksum") == _checksum(fields)


def _is_flipped(version: int, fields: dict[str, object]) -> bool:
    """Whether it is a known version's file with one bad bit, which no upgrade would cure."""
    return any(
        (version ^ known).bit_count() == 1 and _is_intact({**fields, "format": known})
        for known in range(1, FORMAT_VERSION + 1)
    )
