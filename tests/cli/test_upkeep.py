import signal

import freezegun
import pytest

import kvlog
from kvlog import LogManager
from tests.cli.verbs import fill, finish, flip, messages_in, snapshot, stored
from tests.support.formats import edit_settings, identity_of, open_in_older_release, unpack
from tests.support.logs import drained, named, numbered
from tests.support.waiting import wait_for


@pytest.fixture
def three_days(folder):
    for day, word in enumerate([b"first", b"second", b"third"], 1):
        with freezegun.freeze_time(f"2020-03-0{day}T12:00Z"):
            fill(folder, [word])
    return folder


def test_listing_resetting_and_deleting_a_marker(cli, log, location):
    log.add_many(numbered(3))
    drained(log)
    reset = "markers", "reset", location, "log", "m", "--to"
    assert cli(*reset, "start").text == "Marker 'm' now has 3 messages to read.\n"
    [marker] = cli("markers", "list", location, "--json").records[0]["markers"]
    assert (marker["log"], marker["name"], marker["lag"]) == ("log", "m", 3)
    cli(*reset, "end", "--yes")
    assert drained(log) == []
    cli("markers", "delete", location, "log", "m")
    assert log.marker_names() == []


def test_resetting_to_a_time(cli, three_days):
    cli("read", three_days, "log", "--marker", "m")
    reset = "markers", "reset", three_days, "log", "m", "--to"
    assert "'start', 'end', a cursor" in cli(*reset, "begin", status=2).complaint
    cli(*reset, "2020-03-02T00:00Z")
    assert cli("read", three_days, "log", "--marker", "m").lines == [b"second", b"third"]


@pytest.mark.parametrize("command", ["markers reset --to=end", "markers delete", "redrive"])
def test_a_missing_marker_lists_the_others(cli, three_days, command):
    cli("read", three_days, "log", "--marker", "m")
    said = cli(*command.split(), three_days, "log", "n", status=1).complaint
    assert said == "there is no marker 'n'; the markers are 'm'"


def test_a_marker_in_use_is_left_alone(cli, spawn, shared_location):
    fill(shared_location, [b"a"])
    reader = spawn("read", shared_location, "log", "--marker", "m", "--follow")
    reader.stdout.readline()
    for command in ["reset", "--to=start"], ["delete"]:
        said = cli("markers", *command, shared_location, "log", "m", status=1).complaint
        assert "is in use" in said


def test_redrive_reaches_one_marker_once(cli, log, location):
    log.add(b"not a number")
    drained(log, "other")
    with log.register_reader(named(), lambda m: int(m.content), max_attempts=1) as reader:
        reader.wait_until_caught_up(30)
    assert cli("redrive", location, "log", "m").text == "Handed 1 dead letter back to 'm'.\n"
    assert "Handed 0 dead letters" in cli("redrive", location, "log", "m").text
    assert (drained(log), drained(log, "other")) == ([b"not a number"], [])


def test_trim_says_what_it_removed_and_a_reader_what_it_missed(cli, three_days):
    cli("read", three_days, "log", "--marker", "m", "--until", "2020-01-01")
    fill(three_days, [b"fresh"])
    fill(three_days, [b"a"], "kept")
    with LogManager(three_days) as manager:
        manager.open_log("log").configure(ttl=86400)
    kept, trimmed = cli("trim", three_days).text.splitlines()
    assert kept == "kept: has no retention options, so all is kept"
    assert trimmed.startswith("log: removed 3 messages, ")
    done = cli("read", three_days, "log", "--marker", "m")
    assert done.lines == [b"fresh"]
    assert "3 messages were removed before marker 'm' read them" in done.complaint


def test_verify_passes_beside_a_writer(cli, log, location):
    log.add_many(numbered(3)).result()
    assert cli("verify", location).text == "log: ok, 3 messages\n"


def test_verify_names_the_damage_and_changes_nothing(cli, three_days):
    path = flip(three_days, b"second")
    before = snapshot(three_days)
    said = cli("verify", three_days, "log", status=1).text
    assert said.startswith("log: DAMAGED")
    assert f"{path}, page " in said
    assert snapshot(three_days) == before


def test_repair_says_what_was_lost_and_where_the_originals_are(cli, three_days):
    assert cli("repair", three_days).text == "log: nothing to repair, 3 messages kept\n"
    flip(three_days, b"second")
    said = cli("repair", three_days).text
    assert said.startswith("log: repaired, 2 messages kept\n")
    assert "lost: 1 message in partition 0, bucket 0, after 2020-03-01T12:00:00+00:00" in said
    assert f"the originals are in {three_days}" in said
    assert stored(three_days) == [b"first", b"third"]
    cli("verify", three_days)


def test_copy_to_a_cluster_where_readers_resume(cli, folder, nats_location):
    fill(folder, numbered(3))
    cli("read", folder, "log", "--marker", "m")
    fill(folder, [b"unread"])
    done = cli("copy", folder, nats_location)
    assert (done.text, done.err) == ("log: copied 4 messages and 1 marker\n", "")
    assert "copied 0 messages" in cli("copy", folder, nats_location, "log").text
    assert messages_in(nats_location) == messages_in(folder)
    assert cli("read", nats_location, "log", "--marker", "m").lines == [b"unread"]


def test_copy_shows_progress_on_a_terminal(spawn, three_days, tmp_path, terminal):
    process = spawn("copy", three_days, tmp_path / "copy", stderr=terminal.device)
    terminal.wait_for(b"log: 3 of 3")
    wait_for(lambda: terminal.shown() and process.poll() is not None)
    assert "copied 3 messages" in finish(process).text


def test_copy_fails_when_it_has_missed_messages_or_left_a_log_out(cli, folder, tmp_path):
    fill(folder, numbered(2), delete_when_read=True)
    fill(folder, numbered(2), "other")
    cli("copy", folder, backup := tmp_path / "backup")
    fill(folder, numbered(100))
    cli("read", folder, "log", "--marker", "m")
    cli("trim", folder, "log")
    assert "100 messages left the source" in cli("copy", folder, backup, status=1).text
    cli("delete", folder, "other", "--yes")
    fill(folder, [b"new"], "other")
    fill(folder, [b"more"])
    done = cli("copy", folder, backup, status=1)
    assert ("log: copied 1 message" in done.text, "other: NOT COPIED" in done.text) == (True, True)
    assert "delete it there" in done.err
    assert "needs the name" in cli("copy", folder, backup, "--as", "new", status=2).complaint
    cli("copy", folder, backup, "other", "--as", "new")
    assert stored(backup, "new") == [b"new"]
    assert "standby" in cli("status", backup).text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_copy_follows_and_shows_its_lag(cli, spawn, folder, tmp_path, number):
    process = spawn("copy", folder, backup := tmp_path / "backup", "--follow")
    assert b"there are no logs" in process.stderr.readline()
    fill(folder, numbered(3))
    wait_for(lambda: b"3 messages; 0 behind, lag 0.0s" in process.stdout.readline())
    assert f"{backup} (kvlog copy)" in cli("status", folder).text
    fill(folder, [b"last"])
    process.send_signal(number)
    assert "log: copied 4 messages" in finish(process).text


def test_an_interrupted_copy_is_finished_by_the_next(cli, folder, tmp_path, monkeypatch):
    def interrupted(*arguments, progress, copy=kvlog.copy, **options):
        def report(now):
            if now.done:
                signal.raise_signal(signal.SIGTERM)
            progress(now)

        return copy(*arguments, progress=report, **options)

    fill(folder, numbered(10), buckets=2)
    with monkeypatch.context() as patch:
        patch.setattr(kvlog, "copy", interrupted)
        assert "run it again" in cli("copy", folder, tmp_path / "copy", status=143).complaint
    assert "copied 5 messages" in cli("copy", folder, tmp_path / "copy").text
    assert stored(tmp_path / "copy") == numbered(10)


def test_upgrade_goes_on_past_an_open_log_and_spares_its_dead_letters(cli, tmp_path):
    folder, names = unpack("release-2", tmp_path), ("orders", "orders.billing.dead", "prices")
    with open_in_older_release(folder / "orders.kvlog"):
        done = cli("upgrade", folder, status=1)
    assert done.text == "prices: upgraded to format 3\n"
    assert "older kvlog release" in done.complaint
    assert [identity_of(folder, name).format for name in names] == [2, 2, 3]
    assert cli("upgrade", folder, "orders").text == "orders: upgraded to format 3\n"
    again = cli("upgrade", folder).text
    assert again == "orders: already has format 3\nprices: already has format 3\n"
    assert "'orders'" in cli("upgrade", folder, "nope", status=1).complaint


@pytest.mark.parametrize("command", ["status", "verify", "repair", "trim", "upgrade", "copy"])
def test_a_newer_log_is_not_called_damaged_and_hides_no_other(cli, folder, tmp_path, command):
    for name in ("Newer", "plain"):
        fill(folder, [b"a"], name)
    edit_settings(next(folder.glob("newer*")), {"encryption": "aes"})
    done = cli(command, folder, *[tmp_path / "copy"] * (command == "copy"), status=1)
    assert "plain" in done.text
    assert "the option 'encryption'" in done.text + done.err
    assert "DAMAGED" not in done.text
    assert "kvlog repair" not in done.text


def test_compact_passes_over_logs_that_keep_everything_unless_one_is_named(cli, folder):
    with LogManager(folder) as manager:
        for name in "plain", "prices":
            manager.open_log(name, compact=name == "prices").add_many([b"old", b"new"], "tea")
    plain, prices = cli("compact", folder).text.splitlines()
    assert plain == "plain: has compaction off, so nothing was removed"
    assert prices.startswith("prices: removed 1 message, ")
    assert cli("read", folder, "prices").lines == [b"new"]
    assert "'kvlog configure --compact'" in cli("compact", folder, "plain", status=1).complaint
    assert cli("read", folder, "plain").lines == [b"old", b"new"]
