"""Erases a key from a log and from its dead-letter logs."""

import contextlib

from kvlog.admin.family import family
from kvlog.keys.erasure import erase_key
from kvlog.keys.receipts import Receipts
from kvlog_store.errors import ConfigError, LogNotFoundError
from kvlog_store.protocol import LogStore, RewritableLog, Store
from kvlog_store.records import Timeouts


def rewritable(location: Store, log: LogStore, what: str) -> RewritableLog:
    """Raises `ConfigError` if it is not. `what` is a noun for the job."""
    if not isinstance(log, RewritableLog):
        raise cannot_rewrite(location, what)
    return log


def cannot_rewrite(location: Store, what: str) -> ConfigError:
    return ConfigError(f"{what} needs a folder or memory://, and {location.location} is neither")


def erase(location: Store, name: str, log: LogStore, key: bytes, timeouts: Timeouts) -> int:
    """Messages pass both ways between them, so the dead letters come first and last."""

    def from_dead_letters(*, change: bool) -> None:
        for member in list(family(name, location.log_names))[1:]:
            with (
                contextlib.suppress(LogNotFoundError),
                contextlib.closing(location.open_log(member, None, timeouts)) as opened,
            ):
                letters = rewritable(location, opened, "erasing")
                if change:
                    erase_key(letters, key)

    own = rewritable(location, log, "erasing")
    from_dead_letters(change=False)  # a refusal comes before any change
    from_dead_letters(change=True)
    with contextlib.closing(Receipts(location, name, log, timeouts)) as receipts:
        count = erase_key(own, key, receipts)
    from_dead_letters(change=True)
    return count
