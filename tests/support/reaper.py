"""Kills whatever a test run has started once that run ends, however it ends. Linux only.

A run marks itself with a random value of a resource limit that the kernel no longer enforces. Every
descendant inherits it, and unlike a parent, a process group or an environment it outlasts
daemonising, a change of user and a new process title. A process outside the run's group waits for
the run to end, and kills all that have the mark.
"""

import contextlib
import os
import re
import resource
import secrets
import signal
import sys
import time
from pathlib import Path

RLIMIT_LOCKS = 10
_LEAST_MARK = 2**62


def start():
    """Call this before starting any process. A worker of a run is covered already."""
    if sys.platform != "linux":
        return
    soft, hard = resource.getrlimit(RLIMIT_LOCKS)
    if hard != resource.RLIM_INFINITY or (soft != hard and soft >= _LEAST_MARK):
        return
    mark = _LEAST_MARK + secrets.randbelow(_LEAST_MARK)
    resource.setrlimit(RLIMIT_LOCKS, (mark, hard))
    command = [sys.executable, "-IS", __file__, str(os.getpid()), str(mark)]
    # Whoever reads the run's output must not wait for the reaper's copy of the pipe.
    silenced = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
    os.posix_spawn(sys.executable, command, os.environ, file_actions=silenced, setpgroup=0)


def _marked(mark):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if re.search(rf"^Max file locks +{mark} ", (process / "limits").read_text(), re.M):
                yield int(process.name)


def _reap(run, mark):
    while os.getppid() == run:
        time.sleep(0.1)
    done = {os.getpid()}
    while found := set(_marked(mark)) - done:  # one may have forked meanwhile
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        done |= found


if __name__ == "__main__":
    _reap(*map(int, sys.argv[1:]))
