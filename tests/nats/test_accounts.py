"""Accounts with `max_bytes_required`, in which each stream reserves its room beforehand."""

import pytest

from kvlog import LogManager, ReadMarker, StoreError
from tests.nats.verbs import Operator, append, bodies


def account(limits):
    jetstream = f"jetstream {{ max_bytes_required: true, {limits} }}"
    return f"accounts {{ A {{ {jetstream}, users: [{{user: me}}] }} }}\nno_auth_user: me"


@pytest.mark.parametrize(
    ("limits", "of_server"),
    [
        ("max_file: 1GB", ""),
        ("max_file: 1GB, disk_max_stream_bytes: 8MB", ""),
        ("max_file: -1", ""),
        ("max_file: -1", "max_file_store: 100MB"),
    ],
)
def test_logs_markers_and_dead_letters_work(own_server, nodes, limits, of_server):
    def fail(message):
        raise ValueError

    server = own_server(nodes, config=account(limits), jetstream=of_server)
    with LogManager(server.url) as manager:
        for name in "abc":
            log = manager.open_log(name, partitions=4)
            log.add(bytes(500_000)).result()
        marker = ReadMarker.from_identifier_or_start("m")
        with log.register_reader(marker, fail, max_attempts=1) as subscription:
            subscription.wait_until_caught_up(30)
        assert log.redrive("m") == 1
    # Otherwise a full stream would drop its oldest records.
    assert {stream["config"]["discard"] for stream in server.streams().values()} == {"new"}


def test_a_full_stream_loses_nothing_and_has_two_ways_out(own_server, nodes, open_at):
    url = own_server(nodes, config=account("max_file: 40MB")).url
    log, operator, confirmed = open_at(url), Operator(url), []

    def fill():
        with pytest.raises(StoreError, match=r"is full.*raise the stream's max_bytes"):  # noqa: PT012
            while True:
                append(log, body := b"%06d" % len(confirmed) * 50_000)
                confirmed.append(body)

    fill()
    first = len(confirmed)
    config = operator.api(f"INFO.{operator.lane_stream}")["config"]
    operator.api(
        f"UPDATE.{operator.lane_stream}", **config | {"max_bytes": config["max_bytes"] * 5 // 4}
    )
    fill()
    assert 0 < first < len(confirmed)
    assert bodies(log) == confirmed
    log.drop_before(0, len(confirmed))
    append(log, bytes(300_000))
