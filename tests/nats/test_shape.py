"""The streams of a log that takes its shape late."""

import pytest

from kvlog import LogManager
from tests.nats.test_accounts import account
from tests.support.processes import run

DYING = """
    from kvlog_store.nats.entry import Entry

    Entry.changed = lambda *_: os._exit(9)
    LogManager(sys.argv[1]).open_log("log", partitions=5)
"""


@pytest.mark.parametrize("config", ["", account("max_file: 1GB")])
def test_the_streams_of_a_shape_that_never_came_about_go(own_server, nodes, config):
    def lanes():
        return sum(name.rpartition("_")[2].isdecimal() for name in server.streams())

    server = own_server(nodes, config=config)
    with LogManager(server.url) as manager:
        for partitions in (None, 3):
            manager.open_log("log").close()
            run(DYING, server.url, status=9)
            assert lanes() == 5
            if partitions:
                manager.open_log("log", partitions=partitions).add(b"", partition=2).result()
                assert lanes() == partitions
            manager.delete_log("log")
            assert lanes() == 0
