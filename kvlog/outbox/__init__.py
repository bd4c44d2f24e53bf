"""The transactional outbox. No module here loads a database driver before it is needed."""

from kvlog.outbox.outbox import Outbox

__all__ = ["Outbox"]
