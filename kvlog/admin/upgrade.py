"""Upgrades a log and its dead-letter logs now, as opening each for writing does."""

from kvlog.admin.family import family
from kvlog_store.protocol import Store
from kvlog_store.records import FORMAT_VERSION, LogIdentity


def upgrade(store: Store, name: str) -> bool:
    """Whether any of them was of an older format."""
    formats = set()

    def look(identity: LogIdentity) -> LogIdentity:
        formats.add(identity.format)
        return identity

    for member in family(name, store.log_names):
        store.change_identity(member, look)
        store.open_log(member, None, store.timeouts).close()
    return formats != {FORMAT_VERSION}
