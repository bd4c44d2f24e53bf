"""What the tests of all hosts ask for, and check."""

import collections
import math
import os
from pathlib import Path

import kvlog
from tests.support.nats_cluster import free_ports
from tests.support.servers import get_all, host, wait_until_listening
from tests.support.waiting import wait_for

APPS = Path(__file__).parent / "apps"
REQUESTS = 300


def stored(location):
    if os.path.isdir(location):
        assert kvlog.verify(location).damage == ()
    with kvlog.LogManager(location) as manager:
        return list(manager.open_log("log", create=False).read())


def wait_for_two_workers(port, served, max_requests=math.inf):
    """Wait until no worker is starting or ending. `served` counts the replies of each.

    uWSGI's stop misses a worker that it has only just forked. And it ends one at once that is
    between its call of `exit` and Python's exit handlers.
    """

    def settled():
        counts = [count for pid, count in served.items() if Path("/proc", pid).exists()]
        if len(counts) < 2:
            served.update(get_all(port, ["/pid/"] * 8))
            return False
        return max(counts) < max_requests

    wait_for(settled)


def serve_requests(program, options, verb, location, max_requests=None, **settings):
    """Start a server of two workers, send it the requests and stop it. Return its replies."""
    [port] = free_ports(1)
    arguments = options.format(port=port).split()
    with host(program, *arguments, cwd=APPS, LOCATION=location, **settings) as server:
        wait_until_listening(server, port)
        served = collections.Counter()
        wait_for_two_workers(port, served)
        replies = get_all(port, [f"/{verb}/{number}" for number in range(REQUESTS)])
        if max_requests:
            served.update(reply.split()[0] for reply in replies)
            wait_for_two_workers(port, served, max_requests)
        return replies


def check_replies(location, replies, workers=2):
    """Reply N is a process id, then the identity of message N if its add was waited for."""
    messages = stored(location)
    counts = collections.Counter(message.content.decode() for message in messages)
    lost = sum(str(number) not in counts for number in range(len(replies)))
    repeated = len(messages) - len(counts)
    shared_identities = len(messages) - len({(m.sender_id, m.id) for m in messages})
    assert (lost, repeated, shared_identities) == (0, 0, 0)

    by_content = {message.content.decode(): message for message in messages}
    processes = collections.defaultdict(set)
    for number, reply in enumerate(replies):
        pid, _, identity = reply.partition(" ")
        message = by_content[str(number)]
        assert identity in ("", f"{message.sender_id} {message.id}")
        processes[message.sender_id].add(pid)
    assert all(len(pids) == 1 for pids in processes.values())
    assert len(processes) >= workers
    return set(counts)
