"""What the rest of kvlog knows of copies: how a standby ends, and the markers that copies hold."""

from collections.abc import Collection

import attrs

from kvlog_store.diagnostics import logger
from kvlog_store.protocol import LogStore
from kvlog_store.records import Branch, LogIdentity

BACKUP_SUFFIX, UPLOAD_SUFFIX = HOLD_SUFFIXES = " (kvlog copy)", " (kvlog upload)"
"""They end the name of a follower's marker in its source: the second, if it renames the log."""


def if_read(markers: Collection[str]) -> Collection[str]:
    """All of them, if one is a reader's. A backup alone must not make a log give up messages."""
    return () if all(name.endswith(BACKUP_SUFFIX) for name in markers) else markers


def end_standby(name: str, log: LogStore) -> None:
    """Before a message is added. Of several callers, the first one's branch stays."""
    if not log.identity.standby:
        return
    log.confirm()
    branch = Branch.new(log.lane_info(lane).end for lane in range(log.options().lanes))
    for lane, end in enumerate(branch.ends):
        log.sync_through(lane, end)

    def branched(now: LogIdentity) -> LogIdentity:
        branches = (*now.branches, branch) if now.standby else now.branches
        return attrs.evolve(now, branches=branches, standby=False, mirrored=None)

    log.amend(branched)
    logger.info("log %r has taken a message of its own, and is no longer a standby", name)
