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


def serve_requests(program, options, verb, location, max_requests=math.inf, **settings):
    """Start a server of two workers, send it the requests and stop it. Return its replies.

    Workers that have had `max_requests` end first. uWSGI's signal would end such a worker at once
    if it came in the instant between its call of `exit` and Python's exit handlers.
    """
    [port] = free_ports(1)
    arguments = options.format(port=port).split()
    with host(program, *arguments, cwd=APPS, LOCATION=location, **settings) as server:
        wait_until_listening(server, port)
        served = collections.Counter()
        wait_for(lambda: served.update(get_all(port, ["/pid/"] * 8)) or len(served) > 1)
        replies = get_all(port, [f"/{verb}/{number}" for number in range(REQUESTS)])
        served.update(reply.split()[0] for reply in replies)
        spent = [Path("/proc", pid) for pid, count in served.items() if count >= max_requests]
        wait_for(lambda: not any(worker.exists() for worker in spent))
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
