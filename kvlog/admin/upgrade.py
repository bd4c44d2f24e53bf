"""Brings a log to the newest format. Only its settings change, in one atomic step."""

from kvlog_store.protocol import Store
from kvlog_store.records import FORMAT_VERSION, LogIdentity


def upgrade(store: Store, name: str) -> bool:
    """Whether the log was of an older format."""
    new = LogIdentity.new(upgraded=True)
    older = False

    def change(old: LogIdentity) -> LogIdentity:
        nonlocal older
        older |= old.format < FORMAT_VERSION
        return new if old.format < FORMAT_VERSION else old

    store.change_identity(name, change)
    return older
