"""What the releases stored on NATS opens whole, and is upgraded when opened for writing."""

import base64
import concurrent.futures
import gzip
import json
import re
from pathlib import Path

import pytest

from kvlog import ConfigError, LogManager, ReadMarker, StoreError
from kvlog_store.nats.catalog import Catalog
from tests.data.make_nats import READ
from tests.nats.verbs import Operator
from tests.support.processes import run
from tests.support.waiting import wait_for

NAME = "Orders/Zürich"


def restore(location, number):
    """Returns what the release read from it."""
    operator = Operator(location)
    packed = (Path(__file__).parents[1] / "data" / f"nats-format-{number}.json.gz").read_bytes()
    stored = json.loads(gzip.decompress(packed).decode().replace("PREFIX", operator.prefix))
    requests = []
    for stream in stored["streams"]:
        config, messages = stream["config"], stream["messages"]
        config["first_seq"] = messages[0]["seq"] if messages else 0
        requests.append(
            (f"$JS.API.STREAM.CREATE.{config['name']}", json.dumps(config).encode(), {})
        )
        for message in messages:
            lines = base64.b64decode(message.get("hdrs", "")).decode()
            headers = dict(re.findall(r"(Kvlog-Head): (.*)\r", lines))
            requests.append(
                (message["subject"], base64.b64decode(message.get("data", "")), headers)
            )
    operator.request_all(requests)
    return stored["read"]


def opened(store):
    return store.open_log(NAME, None, store.timeouts)


def last_sequences(location):
    streams = Operator(location).api("LIST", subject=f"{Operator(location).prefix}.>")["streams"]
    return {stream["config"]["name"]: stream["state"]["last_seq"] for stream in streams}


@pytest.mark.parametrize("number", [1, 2])
def test_a_release_is_read_whole_before_and_after(nats_location, connect, number):
    read, before = restore(nats_location, number), last_sequences(nats_location)
    follower = opened(connect(nats_location, read_only=True))
    old = follower.identity
    assert json.loads(run(READ, nats_location, "read-only").stdout) == read
    assert (old.format, last_sequences(nats_location)) == (number, before)

    assert json.loads(run(READ, nats_location, "writing").stdout) == read
    new = opened(connect(nats_location, read_only=True)).identity
    assert (new.format, len(new.id), new.upgraded, new.id == old.id) == (
        3,
        32,
        number == 1,
        number == 2,
    )
    wait_for(lambda: follower.identity == new)

    with LogManager(nats_location) as manager:
        log, got = manager.open_log(NAME), []
        assert log.redrive("Billing") == 1
        log.add(b"new", "e").result()
        log.drain(ReadMarker.from_identifier_or_start("Billing"), got.append)
        manager.open_log("deleted").add(b"again").result()
    contents = {message.content for message in got}
    assert {b"poison", b"unread", b"new"} <= contents
    assert b"one" not in contents


def test_an_upgrade_that_was_cut_short_has_stopped_older_writers(
    nats_location, connect, monkeypatch
):
    async def fail(*_):
        raise StoreError("cut short")

    restore(nats_location, 1)
    operator, store = Operator(nats_location), connect(nats_location)
    with monkeypatch.context() as patch:
        patch.setattr(Catalog, "change_identity", fail)
        with pytest.raises(StoreError, match="cut short"):
            opened(store)
    for lane in opened(connect(nats_location, read_only=True))._lanes:
        last = operator.api(f"MSG.GET.{lane.stream}", last_by_subj=lane.subject)["message"]
        assert b"Kvlog-Head: 2 " in base64.b64decode(last["hdrs"])  # the releases read only 1
    assert opened(store).identity.format == 3


def test_of_several_upgrades_one_wins(nats_location, connect):
    restore(nats_location, 1)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        logs = list(pool.map(opened, [connect(nats_location) for _ in range(4)]))
    assert len({log.identity for log in logs}) == 1


@pytest.mark.parametrize("listener", ["running", "paused", "of everything"])
def test_an_older_process_holds_up_the_upgrade(nats_location, connect, monkeypatch, listener):
    monkeypatch.setattr("kvlog_store.nats.store._OPENINGS_SECONDS", 0.1)
    restore(nats_location, 2)
    older, store = opened(connect(nats_location, read_only=True)), connect(nats_location)
    connection = older._connection

    async def handle(message):
        if listener == "running":
            await message.respond(b"")

    subject = older._layout.subject(">" if listener == "of everything" else "open")
    listening = connection.thread.run(connection.listen(subject, handle))
    connection.thread.run(connection.flush())
    if listener != "of everything":
        with pytest.raises(ConfigError, match=f"log '{NAME}' .* older kvlog release"):
            opened(store)
        connection.thread.run(connection.ignore(listening))
        connection.thread.run(connection.flush())
    assert opened(store).identity.format == 3
