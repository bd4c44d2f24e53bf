"""Forks, in interpreters that import kvlog as users do."""

import pytest

import kvlog
from kvlog import ConfigError, IncompatibleMarkerError, LogManager
from tests.support.logs import contents
from tests.support.processes import run, running


@pytest.mark.parametrize("ending", ["os._exit(0)", "sys.exit()", "manager.close(); sys.exit()"])
def test_a_child_leaves_its_parents_locks_alone(folder, ending):
    code = f"""
        manager = LogManager(sys.argv[1])
        log = manager.open_log("log")
        log.add(b"a")
        log.register_reader(ReadMarker.from_identifier_or_start("m"), id).wait_until_caught_up()
        if (pid := os.fork()) == 0:
            {ending}
        print(os.waitpid(pid, 0)[1], flush=True)
        input()
    """
    with running(code, folder) as parent, LogManager(folder) as manager:
        assert parent.stdout.readline() == "0\n"
        with pytest.raises(ConfigError, match="open elsewhere"):
            manager.delete_log("log")
        with pytest.raises(IncompatibleMarkerError):
            manager.open_log("log").delete_marker("m")


@pytest.mark.parametrize("hooks", [True, False])
@pytest.mark.parametrize("send_delay", [0, 0.005])
def test_children_beside_a_busy_parent_store_everything_under_their_own_identities(
    folder, hooks, send_delay
):
    code = f"""
        log = LogManager(sys.argv[1]).open_log("log", partitions=2, send_delay={send_delay})
        children = []
        for child in range(3):
            log.add(b"parent %d" % child).result()
            if (pid := os.fork()) == 0:
                for n in range(100):
                    log.add(b"%d %d" % (child, n), str(n)).result()
                log.add(b"%d last" % child)
                sys.exit()
            children.append(pid)
        for n in range(100):
            log.add(b"parent, later %d" % n).result()
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 3
    """
    run(code, folder, fork_hooks=hooks)
    assert kvlog.verify(folder).ok
    with LogManager(folder) as manager:
        messages = list(manager.open_log("log").read())
    assert len(messages) == len(set(contents(messages))) == 406
    assert len({(m.sender_id, m.id) for m in messages}) == 406
    assert len({m.sender_id for m in messages}) == 4


@pytest.mark.parametrize("hooks", [True, False])
@pytest.mark.parametrize(
    "first_use",
    [
        "pass",
        "assert isinstance(pending.exception(), StoreError)",
        "assert pending.done()",
        "log.flush()",
        "subscription.wait()",
        "manager.close()",
        "assert log.status().messages == 0",
    ],
)
def test_whatever_a_child_does_first_it_leaves_the_buffer_to_its_parent(folder, hooks, first_use):
    code = f"""
        manager = LogManager(sys.argv[1])
        log, got = manager.open_log("log", send_delay=600), []
        subscription = log.register_reader(ReadMarker.from_identifier_or_start("m"), got.append)
        subscription.wait_until_caught_up(30)
        pending = log.add(b"buffered")
        if (pid := os.fork()) == 0:
            {first_use}
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        subscription.wait_until_caught_up(30)
        assert got == list(log.read()) == [pending.result()]
    """
    run(code, folder, fork_hooks=hooks)
