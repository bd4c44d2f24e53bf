"""A location means what its user meant, or is refused with nothing created."""

import os
import shutil
import traceback
from pathlib import Path

import pytest

import kvlog
from kvlog import ConfigError, DiskQueue, LogManager
from tests.support.logs import contents
from tests.support.processes import run

SECRET = "s3cret"
SERVER = f"u:{SECRET}@host:4222"
MISTYPED = [
    *(start + SERVER for start in ("", " ", "nats:/", "nats:", "nats//", "nats;//", "//", "://")),
    *(start + SERVER for start in ("NATS:/", "nats:\\\\", "ntas:/", "tls://", "URL=nats://")),
    f"u:{SECRET}@host",
    f"u:a/{SECRET}@host",
    f"{SECRET}@host:4222",
    f"<nats://{SERVER}>",
    f"file://{SERVER}/data",
    Path(f"nats://{SERVER}"),
    Path("memory://"),
    Path("file:///data"),
    *("host:4222", ":4222", "10.0.0.1:80", "[::1]:4222", "a:9092, b:9092", "host:4222?prefix=a"),
    *("localhost", "127.0.0.1", "nats:host", "nats//host", "memory:", "me@host:/data", "C:\\data"),
    *(" data", "data\n", "./data ", '"./data"', "\ufeffdata", "$HOME/data", "~no-such-user/data"),
    *("file://data", "file://./data", "file:///data?mode=ro", "file:data", "", "a\0b"),
]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    return here


def add(location):
    with LogManager(location) as manager:
        manager.open_log("log").add(b"a")


def stored(location):
    with LogManager(location, read_only=True) as manager:
        return contents(manager.open_log("log").read())


def refusal(use, location):
    with pytest.raises(ConfigError) as raised:
        use(location)
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


@pytest.mark.parametrize("location", MISTYPED, ids=ascii)
def test_a_slip_is_refused_without_its_password(location):
    for use in add, DiskQueue, kvlog.verify, kvlog.repair, lambda to: kvlog.copy("memory://", to):
        refusal(use, location)
    assert os.listdir() == []


@pytest.mark.parametrize("address", [f"nats://{SERVER}", "nats://host", SERVER])
def test_an_address_that_was_joined_to_a_folder_is_refused(here, address):
    assert "server's address" in refusal(add, here / address)
    assert os.listdir() == []


@pytest.mark.parametrize("form", [" {}", "{}\r\n", '"{}"', "\ufeff'{}' "], ids=ascii)
def test_a_url_may_be_as_a_settings_file_left_it(nats_location, form):
    add(form.format(nats_location))
    assert (stored(nats_location), os.listdir()) == ([b"a"], [])


@pytest.mark.parametrize(
    "name", ["a:b", "./host:9092", "backup-2026-03-01T14:30", "me@example.org", "nats/data", "it's"]
)
def test_a_plain_folder_is_one(here, name):
    add(name)
    assert stored(here / name) == [b"a"]


@pytest.mark.parametrize(
    "name", ["host:4222", SERVER, f"nats:/{SERVER}", f" nats://{SERVER}", ":memory:", "data\n"]
)
def test_a_folder_that_has_such_a_name_stays_reachable(here, name):
    add("old")
    os.renames("old", name)
    assert "./NAME" in refusal(stored, name)
    assert stored(f"./{name}") == stored(here / name) == [b"a"]


def test_memory_and_file_urls_in_a_fresh_interpreter(here):
    code = """
        for location in sys.argv[1:]:
            with LogManager(location) as manager:
                manager.open_log("log").add(b"a")
    """
    url = (here / "my d\u00e4ta").as_uri()
    run(code, ":memory:", url, url.replace("file://", "FILE://localhost"))
    assert (os.listdir(), stored("my d\u00e4ta")) == (["my d\u00e4ta"], [b"a", b"a"])


@pytest.mark.parametrize("inside", ["", "/", "/0-0", "/new"])
def test_a_logs_own_folder_is_no_location(inside):
    add("data")
    before = sorted(Path().rglob("*"))
    for use in add, kvlog.verify, lambda to: kvlog.copy("data", to):
        assert "use the location data and the log log" in refusal(use, f"data/log.kvlog{inside}")
    assert sorted(Path().rglob("*")) == before


def test_logs_that_are_inside_a_logs_folder_stay_reachable():
    add("data"), add("other")
    shutil.move("other/log.kvlog", "data/log.kvlog")
    assert stored("data/log.kvlog") == [b"a"]


def test_a_queue_is_in_the_home_folder_unless_that_would_hide_another(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with DiskQueue("~/q") as queue:
        queue.enqueue(b"a")
    assert os.listdir() == []
    os.renames(tmp_path / "q", "~/q")
    assert "could mean" in refusal(DiskQueue, "~/q")
    with DiskQueue("./~/q") as queue:
        assert queue.peek() == b"a"
