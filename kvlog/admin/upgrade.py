"""Brings a log to the newest format. Only its settings change, in one atomic step.

Its dead-letter logs come after it. While older processes have the log open, they may open those
at any moment, so a refusal must leave them as they are.
"""

from collections.abc import Callable

from kvlog.admin.family import family
from kvlog_store.protocol import Store
from kvlog_store.records import FORMAT_VERSION, LogIdentity


def upgrade(store: Store, name: str, release: Callable[[str], object] = lambda _: None) -> bool:
    """Whether any of them was of an older format. `release(name)` is called before each."""
    older = False

    def change(old: LogIdentity) -> LogIdentity:
        nonlocal older
        older |= old.format < FORMAT_VERSION
        return LogIdentity.new(upgraded=True) if old.format < FORMAT_VERSION else old

    for member in family(name, store.log_names):
        release(member)
        store.change_identity(member, change)
    return older
