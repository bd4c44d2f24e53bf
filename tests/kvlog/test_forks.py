"""Forks, in interpreters that import kvlog as users do."""

import pytest

from kvlog import ConfigError, IncompatibleMarkerError, LogManager
from tests.support.processes import running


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
