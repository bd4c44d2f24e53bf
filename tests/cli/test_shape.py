"""Commands beside a log that has no shape yet."""

import pytest

from kvlog import LogManager
from tests.support.waiting import wait_for


@pytest.mark.parametrize("options", [[], ["--partition", 2]])
def test_a_follower_gets_the_lanes_that_append_names(cli, spawn, shared_location, file_of, options):
    with LogManager(shared_location) as manager:
        log = manager.open_log("log")
        follower = spawn("read", shared_location, "log", "-f", "--marker", "m", *options)
        wait_for(lambda: "m" in log.marker_names(), 30)
        cli("append", shared_location, "log", file_of(b"x\n" * 200), "--partitions", 4)
        lanes = log.status().lanes
    assert len(lanes) == 4
    for _ in range(lanes[2].messages if options else 200):
        assert follower.stdout.readline() == b"x\n"


def test_create_names_the_shape_once(cli, folder):
    cli("create", folder, "log")
    assert "'kvlog create'" in cli("configure", folder, "log", "--partitions", 4, status=1).err
    cli("create", folder, "log", "--partitions", 4, "--ttl", "1h")
    assert "--partitions 4, not 2" in cli("create", folder, "log", "--partitions", 2, status=1).err
