"""Writing to a pipe in such a way that its reader is known to have dealt with every line.

An empty pipe proves little: `head -1` reads a whole buffer, and shows one line of it. But a reader
that comes back for more has finished with what it had. So the last line is written only when the
pipe is empty, and the write is over when that line has been read too.
"""

import fcntl
import os
import select
import stat
import struct
import sys
import termios
import time

from kvlog.cli import terminal
from kvlog_store.clock import steady

_SPIN_SECONDS = 0.0003
"""A quick reader is done sooner than the shortest sleep."""
_LONGEST_PAUSE_SECONDS = 0.02


def is_output() -> bool:
    """Node and ksh make their pipes of sockets."""
    mode = os.fstat(terminal.STDOUT).st_mode
    return stat.S_ISFIFO(mode) or (stat.S_ISSOCK(mode) and sys.platform == "linux")


def hand_over(lines: bytes) -> None:
    """Raises `OutputClosed` if the reader leaves before it has asked for the last line."""
    last = lines.rfind(b"\n", 0, -1) + 1
    for part in filter(None, (lines[:last], lines[last:])):
        terminal.write(part)
        _wait_until_read()


def _wait_until_read() -> None:
    """No event says that a pipe is empty."""
    poll, started = select.poll(), steady()
    poll.register(terminal.STDOUT, 0)
    while not poll.poll(0) and _unread_bytes():
        if (waited := steady() - started) < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 16, _LONGEST_PAUSE_SECONDS))
    if poll.poll(0) and not _was_read_before_closing(poll):
        raise terminal.OutputClosed("the output was closed")


def _unread_bytes() -> int:
    info = os.fstat(terminal.STDOUT)
    if sys.platform != "linux":
        return info.st_size
    request = termios.FIONREAD if stat.S_ISFIFO(info.st_mode) else termios.TIOCOUTQ
    count: int = struct.unpack("i", fcntl.ioctl(terminal.STDOUT, request, bytes(4)))[0]
    return count


def _was_read_before_closing(poll: "select.poll") -> bool:
    """On Linux a pipe keeps what is unread, and a socket turns it into an error. macOS forgets."""
    if sys.platform != "linux" or _unread_bytes():
        return False
    is_socket = stat.S_ISSOCK(os.fstat(terminal.STDOUT).st_mode)
    return not (is_socket and any(events & select.POLLERR for _, events in poll.poll(0)))
