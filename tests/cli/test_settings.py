import shlex

import attrs
import pytest

from kvlog import LogManager
from kvlog_store.records import StoredOptions
from tests.cli.verbs import fill, snapshot

FIXED = "--partitions 4 --buckets 2 --timeslice 10m --partitioner murmur2"
CHANGEABLE = (
    "--ttl 7d --max-bytes '1.5 GB' --when-full drop-oldest --delete-when-read --compact "
    "--tombstone-ttl 1h30m --compression zstd --no-durable --keep-bytes 2MB"
)
SHAPE = StoredOptions(partitions=4, buckets=2, timeslice=600, partitioner="murmur2")
NO_DEFAULTS = attrs.evolve(
    SHAPE,
    ttl=604_800,
    max_bytes=1_500_000_000,
    when_full="drop_oldest",
    delete_when_read=True,
    compact=True,
    tombstone_ttl=5400,
    keep_bytes=2_000_000,
    compression="zstd",
    durable=False,
)


def options_in(location):
    with LogManager(location, read_only=True) as manager:
        return manager.open_log("log").status().options


def test_create_sets_every_stored_option(cli, folder):
    said = cli("create", folder, "log", *shlex.split(f"{FIXED} {CHANGEABLE}")).text
    assert options_in(folder) == NO_DEFAULTS
    assert not attrs.asdict(NO_DEFAULTS).items() & attrs.asdict(StoredOptions()).items()
    assert {"ttl 7 days", "max-bytes 1.5 GB", "durable no"} < {
        " ".join(line.split()) for line in said.splitlines()
    }


def test_configure_sets_and_clears_them_for_a_process_that_has_the_log_open(cli, folder):
    cli("create", folder, "log", *FIXED.split())
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        assert "7 days (was none)" in cli("configure", folder, "log", *shlex.split(CHANGEABLE)).text
        assert log.status().options == NO_DEFAULTS
    undo = (
        "--ttl none --max-bytes None --when-full refuse --no-delete-when-read --no-compact "
        "--tombstone-ttl 1d --compression none --durable --keep-bytes none"
    )
    cli("configure", folder, "log", *undo.split())
    assert options_in(folder) == SHAPE


def test_what_is_left_out_stays(cli, shared_location):
    cli("create", shared_location, "log", "--ttl", "7d", "--no-durable", "--delete-when-read")
    cli("configure", shared_location, "log", "--max-bytes", "500mb")
    assert options_in(shared_location) == StoredOptions(
        ttl=604_800, durable=False, delete_when_read=True, max_bytes=500_000_000
    )


def test_showing_the_options_and_creating_it_again_change_nothing(cli, folder):
    fill(folder, [b"a"], partitions=4, ttl=86_400)
    before = snapshot(folder)
    shown = cli("configure", folder, "log").text
    assert "1 day" in shown
    again = cli("create", folder, "log", "--partitions", 4, "--ttl", "24h").text
    assert again == f"Log 'log' exists already.\n{shown}"
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("create --ttl 7d", 1, "has --ttl none, not 7 days; 'kvlog configure' changes that"),
        ("create --partitions 2", 1, "has --partitions 4, not 2; that is fixed"),
        (
            "configure --timeslice 1d --ttl 7d",
            1,
            "has --timeslice 1 hour, not 1 day; that is fixed",
        ),
        ("configure --max-bytes 100kB --ttl 7d", 2, "--max-bytes must be at least 131072"),
    ],
)
def test_a_refusal_changes_no_option(cli, folder, command, status, cause):
    fill(folder, [], partitions=4)
    name, *options = command.split()
    assert cause in cli(name, folder, "log", *options, status=status).complaint
    assert options_in(folder) == StoredOptions(partitions=4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--ttl 1m", "--ttl: '1m' could mean minutes or months"),
        ("--ttl 0", "for no limit, write none"),
        ("--timeslice 0s", "--timeslice must be from 0.001"),
        ("--max-bytes 1,5GB", "--max-bytes: the comma"),
        ("--when-full wait", "--when-full is one of"),
        ("--compression gzip", "--compression is one of"),
        ("--partitions 100 --buckets 100", "at most 512"),
    ],
)
def test_a_bad_value_creates_nothing(cli, folder, options, cause):
    assert cause in cli("create", folder, "log", *options.split(), status=2).complaint
    assert not folder.exists()


def test_an_option_that_will_not_do_what_it_seems_to_brings_a_warning(cli, folder):
    assert cli("create", folder, "log", "--ttl", "10min").err == ""
    assert "--max-bytes" in cli("configure", folder, "log", "--when-full", "block").complaint


def test_what_a_log_cannot_have_names_the_reason(cli, nats_location):
    assert "needs a folder" in cli("create", nats_location, "log", "--compact", status=1).complaint
