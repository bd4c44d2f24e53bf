"""The three ways in which a process can fork, as code that runs before kvlog is imported.

Each makes `os.fork()` fork that way.
"""

from tests.support.processes import NO_FORK_HOOKS

# Python survives a fork in C only if the process has no other thread. kvlog starts none in what it
# takes for uWSGI's master.
_IN_C = """\
import ctypes, os, sys, types
sys.modules["uwsgi"] = types.SimpleNamespace(masterpid=lambda pid=os.getpid(): pid)
def fork_in_c():
    assert len(sys._current_frames()) == 1, "another thread is running"
    pid = ctypes.PyDLL(None).fork()
    assert pid >= 0, "the fork failed"  # to kill and waitpid, -1 means every process
    return pid
os.fork = fork_in_c
"""

FORKS = {"with hooks": "", "without kvlog's hooks": NO_FORK_HOOKS, "in C": _IN_C}
