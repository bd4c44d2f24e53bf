import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kvlog
from kvlog.cli.app import run
from tests.cli.verbs import fill, finish, snapshot
from tests.support.nats_cluster import NatsCluster

NEED_A_LOG = [
    "read {} {}",
    "read {} {} --marker m",
    "read {} {} --follow",
    "read {} {} --marker m --peek",
    "configure {} {}",
    "configure {} {} --ttl 7d",
    "compact {} {}",
    "erase {} {} key",
    "erase {} {} key --yes",
    "delete {} {}",
    "delete {} {} --yes",
    "status {} {}",
    "status {} {} --watch",
    "markers list {} {}",
    "markers reset {} {} m --to start",
    "markers delete {} {} m",
    "redrive {} {} m",
    "trim {} {}",
    "verify {} {}",
    "repair {} {}",
    "copy {} elsewhere {}",
    "relay {} {} app.db",
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", NEED_A_LOG)
def test_what_is_missing_lists_what_exists_and_creates_nothing(cli, tmp_path, command):
    fill("data", [b"a"], "orders")
    Path("app.db").touch()
    before = snapshot(tmp_path)
    no_log = cli(*command.format("data", "ordres").split(), status=1).complaint
    assert no_log.endswith(f"no log 'ordres' in {tmp_path}/data; its logs are 'orders'")
    no_folder = cli(*command.format("dta/x", "orders").split(), status=1).complaint
    assert no_folder == f"there is no folder 'dta/x'; there are logs in '{tmp_path}/data'"
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "command", [*NEED_A_LOG, "append {} {}", "create {} {}", "copy data {} {}", "read {}"]
)
def test_a_logs_own_folder_names_the_location_to_use(cli, tmp_path, command):
    fill("data", [b"a"], "orders")
    before = snapshot(tmp_path)
    said = cli(*command.format("data/orders.kvlog", "orders").split(), status=1).complaint
    assert said.endswith("is not a location; use the location data and the log orders")
    assert snapshot(tmp_path) == before


def test_so_does_any_path_inside_it(cli, tmp_path, monkeypatch):
    fill("my data", [b"a"], "Q1 orders")
    [file] = tmp_path.rglob("*.dq")
    advice = "use the location {} and the log 'Q1 orders'"
    assert advice.format(f"'{tmp_path}/my data'") in cli("status", file, status=1).complaint
    monkeypatch.chdir(file.parent)
    assert advice.format("../..") in cli("status", ".", status=1).complaint


def test_so_does_a_logs_name_after_a_slash(cli):
    fill("data", [], "orders")
    advice = "; use the location data and the log orders"
    assert advice in cli("status", "data/orders/", status=1).complaint
    assert advice in cli("read", "data/orders", status=2).complaint


def test_a_location_that_only_looks_like_a_logs_folder_works(cli):
    fill("all.kvlog", [b"a"], "outer")
    assert cli("read", "all.kvlog", "outer").lines == [b"a"]


def test_a_missing_log_on_a_cluster(cli, nats_location):
    fill(nats_location, [], "orders")
    assert "its logs are 'orders'" in cli("read", nats_location, "x", status=1).complaint


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["reed"], 2, "Did you mean 'read'"),
        (["read", "data"], 2, "Missing argument 'LOG' (see 'kvlog read --help')"),
        (["read", "data", "log", "--since", "soon"], 2, "'--since': 'soon' is not a time"),
        (["status", "data"], 1, "there is no folder 'data', and no logs in"),
        (["status", ".", "--interval", "nan"], 2, "interval must be from"),
        (["status", "ftp://data"], 1, "unknown kind of location"),
        (["status", ""], 1, "a location has 1 to"),
        (["append", "data", "log", "a\n\x1b[2J\udcff"], 1, r"cannot read a\n\x1b[2J\udcff"),
    ],
)
def test_an_error_is_one_line(cli, arguments, status, cause):
    done = cli(*arguments, status=status)
    assert cause in done.complaint
    assert done.out == b""


@pytest.mark.parametrize(
    "arguments",
    [
        ["nats://ann:hunter2@127.0.0.1"],
        ["status", ".", "log", "nats://hunter2@127.0.0.1"],
        ["status", ".", "--nats://ann:hunter2@127.0.0.1"],
        ["read", ".", "nats://ann:x\\hunter2@127.0.0.1"],
        ["read", "nats://ann:x/hunter2@127.0.0.1", "log"],
        ["append", "nats:/ann:hunter2@127.0.0.1", "log"],
        ["append", "nats//ann:hunter2@127.0.0.1", "log"],
        ["append", "log", "nats://ann:hunter2@127.0.0.1"],
        ["create", "log", "nats://ann:hunter2@127.0.0.1"],
        ["read", "ann:hunter2@127.0.0.1:4222", "log"],
        ["relay", ".", "log", "postgresql:/ann:hunter2@127.0.0.1/db"],
        ["relay", ".", "log", "mysql://ann:hunter2@127.0.0.1/db"],
        ["relay", ".", "log", "host=127.0.0.1 password=hunter2"],
    ],
    ids=" ".join,
)
def test_a_mistyped_command_shows_no_secret(capfd, tmp_path, arguments):
    assert run(arguments) in (1, 2)
    assert "hunter2" not in "".join(capfd.readouterr())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("rest", ["ann:%hunter2@127.0.0.1", "ann:hunter2@[", "?password=%hunter2"])
def test_the_database_driver_does_not_get_to_quote_a_secret(cli, rest):
    fill("data", [])
    said = cli("relay", "data", "log", f"postgresql://{rest}", status=1).complaint
    assert "***" in said
    assert "hunter2" not in said


def test_a_refused_password_is_not_shown(spawn, tmp_path, nats_program):
    config = "authorization { user: ann, password: right }"
    with NatsCluster(tmp_path / "nats", 1, config=config) as server:
        done = finish(spawn("status", server.url.replace("//", "//ann:hunter2@")), 1)
    assert "hunter2" not in done.complaint
    assert str(server.ports[0]) in done.complaint


def test_not_even_a_traceback_shows_a_secret(cli, monkeypatch):
    def faulty(location, log):
        raise ValueError(f"cannot cope with {location}")

    monkeypatch.setattr(kvlog, "verify", faulty)
    said = cli("verify", "nats://ann:hunter2@127.0.0.1", status=1).err
    assert "Traceback" in said
    assert "cannot cope with nats://ann:***@127.0.0.1" in said
    assert "hunter2" not in said


def test_a_closed_pipe_is_quiet_and_is_not_success(spawn):
    fill("data", [])
    gone, output = os.pipe()
    os.close(gone)
    process = spawn("verify", "data", stdout=output)
    os.close(output)
    assert finish(process, 141).err == ""


def test_the_installed_command_shows_its_version():
    shown = subprocess.check_output([Path(sys.executable).with_name("kvlog"), "--version"])
    assert shown.decode() == f"kvlog {importlib.metadata.version('kvlog')}\n"


def test_no_arguments_list_the_commands(cli):
    listed = cli().text.split()
    assert {"append", *(command.split()[0] for command in NEED_A_LOG)} <= set(listed)
