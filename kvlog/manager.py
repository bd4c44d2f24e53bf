"""`LogManager`: a location, and the logs that are open in it."""

import os
from collections.abc import Iterable
from typing import Any, Self, TypeVar, Unpack, overload

from kvlog.admin.erasure import cannot_rewrite
from kvlog.admin.family import check_public, family, public_names
from kvlog.admin.upgrade import upgrade
from kvlog.keys.receipts import receipts_log
from kvlog.log import Log
from kvlog.options import (
    MAX_LANES,
    LogOptions,
    ManagerOptions,
    changed,
    check_flag,
    check_options,
)
from kvlog.runtime.manager_handle import ManagerHandle
from kvlog.validation import check_log_name
from kvlog_readers.messages import Codec
from kvlog_readers.validation import Duration, check_count, check_name, check_timeout
from kvlog_store import process
from kvlog_store.clock import Deadline
from kvlog_store.errors import ConfigError
from kvlog_store.locations import open_store
from kvlog_store.protocol import Store
from kvlog_store.records import Provisional

MAX_SENDER_LABEL_BYTES = 255

_T = TypeVar("_T")


class LogManager:
    """The logs at `location`: a folder, `memory://` or `nats://...`."""

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        sender_id: str | None = None,
        read_partitions: Iterable[int] | None = None,
        read_only: bool = False,
    ) -> None:
        label = (os.uname().nodename or "kvlog") if sender_id is None else sender_id
        options = ManagerOptions(
            label=check_name(label, "sender_id", MAX_SENDER_LABEL_BYTES),
            read_partitions=_check_partitions(read_partitions),
            read_only=check_flag(read_only, "read_only"),
        )
        process.check_fork()
        self._handle = ManagerHandle(open_store(location, read_only=read_only), options)

    @overload
    def open_log(
        self, name: str, *, create: bool = True, codec: Codec[_T], **options: Unpack[LogOptions]
    ) -> Log[_T]: ...

    @overload
    def open_log(
        self, name: str, *, create: bool = True, codec: None = None, **options: Unpack[LogOptions]
    ) -> Log[bytes]: ...

    def open_log(self, name: str, *, create: bool = True, **options: Any) -> Log[Any]:
        """Open a log, creating it unless `create` is False. While open, it is the same object."""
        check_log_name(name)
        check_public(name)
        check_flag(create, "create")
        stored, local = check_options(options)
        shape = changed(Provisional(), stored)
        may_create = create and not self._handle.options.read_only
        if may_create and shape.compact and not (store := self._handle.use()).can_rewrite:
            if name not in store.log_names():  # a copy may have brought one
                raise cannot_rewrite(store, "compaction")
            may_create = False
        return self._handle.open_log(name, shape if may_create else None, stored, local, Log)

    def log_names(self) -> list[str]:
        return public_names(self._handle.use())

    def delete_log(self, name: str) -> None:
        """Remove a log, its markers and its dead letters for good. Those open here are closed."""
        store = self._changing(name, "delete")
        self._delete(store, name)
        names = store.log_names()
        members = family(name, lambda: names)
        dependents = [other for member in members for other in (member, receipts_log(member))]
        for other in filter(set(names).__contains__, dependents[1:]):
            try:
                self._delete(store, other)
            except ConfigError as error:
                raise ConfigError(f"log {name!r} is deleted, but not {other!r}: {error}") from None

    def upgrade_log(self, name: str) -> bool:
        """Upgrade a log and its dead letters now, and say whether any was of an older format."""
        store = self._changing(name, "upgrade")
        return self._handle.errand(lambda: upgrade(store, name))

    def close(self, timeout: Duration | None = None) -> None:
        """Close every log, as `Log.close` does."""
        self._handle.close(Deadline(check_timeout(timeout)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        handle = self._handle
        return f"<LogManager {handle.store.location!r}{' (closed)' if handle.closing else ''}>"

    def _delete(self, store: Store, name: str) -> None:
        self._handle.close_log(name)
        store.delete_log(name)

    def _changing(self, name: str, verb: str) -> Store:
        check_log_name(name)
        store = self._handle.use()
        if self._handle.options.read_only:
            raise ConfigError(f"a read-only manager cannot {verb} a log")
        return store


def _check_partitions(partitions: Iterable[int] | None) -> frozenset[int] | None:
    if partitions is None:
        return None
    if not isinstance(partitions, Iterable):
        raise TypeError(f"read_partitions is an iterable of int, not {type(partitions).__name__}")
    checked = frozenset(
        check_count(partition, "each of read_partitions", least=0, most=MAX_LANES - 1)
        for partition in partitions
    )
    if not checked:
        raise ConfigError("read_partitions is empty; leave it out to read every partition")
    return checked
