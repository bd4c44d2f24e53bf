"""Nothing that a test starts outlives pytest."""

import contextlib
import os
import select
import signal
import sys
from pathlib import Path

import pytest

from tests.support.processes import running

TEST = """
import os, signal, subprocess, sys

def test():
    def start(script, **how):
        return subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, **how)

    user = 65534 if os.geteuid() == 0 else None
    stopped = start("echo $$; exec sleep 100", start_new_session=True, env={}, user=user)
    orphaner = start("sleep 100 & echo $!", start_new_session=True)
    pids = [int(each.stdout.readline()) for each in (stopped, orphaner)]
    stopped.send_signal(signal.SIGSTOP)
    orphaner.wait()
    if (fork := os.fork()) == 0:
        os.setsid()
        signal.alarm(100)
        signal.pause()
    print("started", *pids, fork, flush=True)
    sys.stdin.read()
"""

# A run of its own, and no part of this one.
PYTEST = """
    import pytest, resource
    from tests.support.reaper import RLIMIT_LOCKS
    resource.setrlimit(RLIMIT_LOCKS, (resource.RLIM_INFINITY,) * 2)
    os.setsid()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    pytest.main(["-qs", "-p", "tests.conftest", sys.argv[1]])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the reaper needs Linux")
@pytest.mark.parametrize("end", ["killed", "killed with its group", "finished"])
def test_stopped_and_orphaned_children_die_with_pytest(tmp_path, monkeypatch, end):
    monkeypatch.chdir(Path(__file__).parents[1])
    (tmp_path / "test_children.py").write_text(TEST)
    with contextlib.ExitStack() as stack:
        bystander = stack.enter_context(running("input()"))
        run = stack.enter_context(running(PYTEST, tmp_path))
        children = [os.pidfd_open(int(pid)) for pid in run.stdout.readline().split()[1:]]
        for child in children:
            stack.callback(os.close, child)
        assert len(children) == 3
        assert select.select(children, [], [], 0)[0] == []
        if end == "finished":
            run.stdin.close()
        else:
            (os.kill if end == "killed" else os.killpg)(run.pid, signal.SIGKILL)
        survivors = [child for child in children if not select.select([child], [], [], 10)[0]]
        for child in survivors:
            signal.pidfd_send_signal(child, signal.SIGKILL)
        assert survivors == []
        assert bystander.poll() is None
