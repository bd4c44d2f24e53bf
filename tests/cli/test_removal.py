import subprocess

import pytest

from kvlog import LogManager, dead_letter_log
from tests.cli.verbs import fill, finish, snapshot, stored


@pytest.fixture
def people(folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        log.add_many([b"ann's secret", b"ann's other secret"], "ann")
        log.add(b"bob's", b"\x00\xff")
    return folder


def answering(spawn, terminal, answer, *arguments):
    process = spawn(*arguments, stdin=terminal.device, stderr=terminal.device)
    terminal.wait_for(b"[y/N] ")
    terminal.type(answer)
    return process


def test_erase_asks_and_then_leaves_the_key_in_no_file(spawn, terminal, people):
    done = finish(answering(spawn, terminal, b"y\n", "erase", people, "log", "ann"))
    assert b"Erase key 'ann' from 'log', with its 2 messages" in terminal.shown()
    assert done.text == "Erased 2 messages of key 'ann' from 'log'.\n"
    assert stored(people) == [b"bob's"]
    assert not any(b"secret" in data for data in snapshot(people).values() if data)


def test_delete_asks_and_counts_the_dead_letters(spawn, terminal, people):
    fill(people, [b"letter"], dead_letter_log("log", "m"))
    done = finish(answering(spawn, terminal, b" YES\n", "delete", people, "log"))
    assert b"with its 3 messages, 0 markers and 1 dead letter?" in terminal.shown()
    assert done.text == "Deleted 'log'.\n"
    assert not (people / "log.kvlog").exists()


@pytest.mark.parametrize(
    ("command", "answer"), [("erase ann", b"\n"), ("delete", b"no\n"), ("delete", b"\x04")]
)
def test_any_other_answer_changes_nothing(spawn, terminal, people, command, answer):
    before, (name, *key) = snapshot(people), command.split()
    finish(answering(spawn, terminal, answer, name, people, "log", *key), 1)
    assert snapshot(people) == before


@pytest.mark.parametrize("command", ["erase ann", "delete"])
def test_a_yes_from_a_pipe_does_not_count(spawn, terminal, people, command):
    before, (name, *key) = snapshot(people), command.split()
    process = spawn(name, people, "log", *key, stdin=subprocess.PIPE, stderr=terminal.device)
    finish(process, 2, input=b"y\n")
    terminal.wait_for(b"add --yes")
    assert snapshot(people) == before


def test_a_binary_key_is_given_as_base64(cli, people):
    assert cli("read", people, "log", "--key-base64", "AP8=").lines == [b"bob's"]
    cli("erase", people, "log", "--key-base64", "AP8=", "--yes")
    for arguments in (
        [],
        ["--key-base64", "ann!"],
        ["ann", "--key-base64", "AP8="],
        ["a", "--key=b"],
    ):
        cli("erase", people, "log", *arguments, "--yes", status=2)
    assert stored(people) == [b"ann's secret", b"ann's other secret"]


def test_a_log_that_is_in_use_is_not_deleted(cli, shared_location):
    with LogManager(shared_location) as manager:
        manager.open_log("log").add(b"a").result()
        assert "open" in cli("delete", shared_location, "log", "--yes", status=1).complaint
    cli("delete", shared_location, "log", "--yes")
    assert cli("status", shared_location).text == "There are no logs.\n"


def test_a_damaged_log_can_be_deleted(spawn, terminal, people):
    (people / "log.kvlog" / "log.json").write_text("{")
    finish(answering(spawn, terminal, b"y\n", "delete", people, "log"))
    assert b"which cannot be read" in terminal.shown()
    assert not (people / "log.kvlog").exists()


def test_a_cluster_refuses_an_erase_before_any_question(cli, nats_location):
    fill(nats_location, [])
    assert "needs a folder" in cli("erase", nats_location, "log", "k", status=1).complaint


def test_erase_takes_the_key_as_read_does(cli, people):
    cli("erase", people, "log", "--key", "ann", "--yes")
    assert stored(people) == [b"bob's"]
