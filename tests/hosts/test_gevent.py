"""Under gevent's patches kvlog's threads are greenlets, all on one real thread."""

import subprocess
import sys
import textwrap

import pytest

from tests.hosts.checks import stored

PATCH, IMPORT = "from gevent import monkey; monkey.patch_all()", "from kvlog import *"


@pytest.fixture(params=[(PATCH, IMPORT), (IMPORT, PATCH)], ids=["patch first", "import first"])
def run(request, location):
    def run(code):
        lines = ["import os, sys, gevent", *request.param, textwrap.dedent(code)]
        command = [sys.executable, "-c", "\n".join(lines), location]
        subprocess.run(command, check=True, timeout=40)

    return run


def test_greenlets_add_and_read(run, location):
    run("""
        with LogManager(sys.argv[1]) as manager:
            log, got = manager.open_log("log", partitions=4), []
            reader = log.register_reader(ReadMarker.from_identifier_or_start("m"), got.append)
            def produce(key):
                return [log.add(b"%d" % n, key).result() for n in range(15)]
            producers = [gevent.spawn(produce, str(key)) for key in range(20)]
            confirmed = [producer.get() for producer in producers]
            reader.wait_until_caught_up(30)
        for messages in confirmed:
            assert [m for m in got if m.key == messages[0].key] == messages
    """)
    assert len({(message.sender_id, message.id) for message in stored(location)}) == 300


def test_two_managers_at_once_and_a_third_after_them(run, location):
    run("""
        with LogManager(sys.argv[1]) as first, LogManager(sys.argv[1]) as second:
            first.open_log("log").add(b"first").result()
            second.open_log("log").add(b"second").result()
            first.close()
            second.open_log("log").add(b"second again").result()
        with LogManager(sys.argv[1]) as third:
            third.open_log("log").add(b"third")
    """)
    contents = [message.content for message in stored(location)]
    assert contents == [b"first", b"second", b"second again", b"third"]


def test_a_forked_child_and_an_exit_without_close(run, location):
    # A child inherits greenlets, unlike threads: its parent's must not go on there.
    run("""
        log = LogManager(sys.argv[1]).open_log("log", send_delay=0.05)
        def record(message):
            assert os.getpid() == parent or os._exit(3)
        parent = os.getpid()
        reader = log.register_reader(ReadMarker.from_identifier_or_start("m"), record)
        log.add(b"confirmed").result()
        log.add(b"buffered")
        if (pid := os.fork()) == 0:
            log.add(b"child").result()
            gevent.sleep(0.5)
            log.add(b"child's last")
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        reader.wait_until_caught_up(30)
        log.add(b"last")
    """)
    contents = sorted(message.content for message in stored(location))
    assert contents == [b"buffered", b"child", b"child's last", b"confirmed", b"last"]
