"""Web servers and other hosts, as real processes with their workers."""

import concurrent.futures
import contextlib
import os
import signal
import socket
import sysconfig
import urllib.request
from pathlib import Path

from tests.support.processes import process_group
from tests.support.waiting import wait_for

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def host(program, *arguments, cwd, stop=signal.SIGTERM, **variables):
    """Run a program of this environment. At the end it gets `stop`, and must end by itself."""
    command = [Path(sysconfig.get_path("scripts")) / program, *map(str, arguments)]
    variables = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    with process_group(command, cwd=cwd, env=variables) as process:
        yield process
        process.send_signal(stop)
        process.wait(30)


def wait_until_listening(process, port):
    def listening():
        assert process.poll() is None, "the server has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(listening, 60)


def get_all(port, paths):
    """The bodies of the replies, from eight clients at once."""

    def get(path):
        with DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=30) as reply:
            return reply.read().decode()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return list(pool.map(get, paths))
