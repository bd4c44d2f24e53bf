"""A durable log takes messages only where the servers are known to sync each write."""

import contextlib
import re
import sqlite3

import pytest

import kvlog
from kvlog import ConfigError, LogManager, Outbox, ReadMarker
from kvlog.kafka import Broker
from kvlog.logging import Handler
from tests.kafka.wire import Wire, batch, record
from tests.nats.verbs import Operator
from tests.support.processes import run
from tests.support.waiting import wait_for

BOTH_WAYS_OUT = r"sync_interval: always.*sync=always.*durable=False"
MARKER = ReadMarker.from_identifier_or_start("m")
TOLD_BY_THE_SYSTEM_ACCOUNT = """
    accounts {
        SYS { exports: [{service: "$SYS.REQ.SERVER.PING.JSZ", response_type: stream}] }
        APP {
            jetstream: enabled, users: [{user: me}]
            imports: [{service: {account: SYS, subject: "$SYS.REQ.SERVER.PING.JSZ"}}]
        }
    }
    system_account: SYS
    no_auth_user: me
"""


@pytest.fixture
def unstated(nats_location):
    return nats_location.replace("sync=always&", "")


@pytest.fixture
def open_log(cleanup):
    return lambda url, **options: cleanup.enter_context(LogManager(url)).open_log("log", **options)


def contents(log):
    return [message.content for message in log.read()]


def fail(message):
    raise ValueError


def test_a_durable_log_is_read_but_not_added_to(nats_location, unstated, open_log):
    stated = open_log(nats_location)
    stated.add(b"a").result()
    code = """
        log = LogManager(sys.argv[1]).open_log("log")
        for options in {}, {"idempotency_key": "once"}:
            try:
                log.add(b"b", **options).result()
            except ConfigError as error:
                print("sync=always" in str(error), "durable=False" in str(error))
        log.drain(ReadMarker.from_identifier_or_start("m"), lambda message: print(message.content))
    """
    assert run(code, unstated).stdout.splitlines() == ["True True", "True True", "b'a'"]
    assert (contents(stated), stated.status().markers["m"].lag) == ([b"a"], 0)


def test_the_refusal_follows_the_logs_option(unstated, open_log):
    log = open_log(unstated, durable=False)
    log.add(b"a").result()
    log.configure(durable=True)
    with pytest.raises(ConfigError, match=BOTH_WAYS_OUT):
        log.add(b"b")
    log.configure(durable=False)
    log.add(b"c").result()
    assert contents(log) == [b"a", b"c"]


def test_a_refused_dead_letter_or_redrive_keeps_its_message(
    nats_location, unstated, open_log, caplog
):
    stated, log = open_log(nats_location), open_log(unstated)
    stated.add(b"a").result()
    with log.register_reader(MARKER, fail, max_attempts=1):
        wait_for(lambda: re.search(f"cannot store a dead letter: .*{BOTH_WAYS_OUT}", caplog.text))
    with stated.register_reader(MARKER, fail, max_attempts=1) as subscription:
        subscription.wait_until_caught_up(30)
    with pytest.raises(ConfigError, match=BOTH_WAYS_OUT):
        log.redrive("m")
    assert stated.redrive("m") == 1


def test_a_refused_relay_keeps_its_rows(nats_location, unstated, open_log):
    log = open_log(unstated)
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        log.add(b"a", persistor=Outbox(db))
        db.commit()
        with pytest.raises(ConfigError, match=BOTH_WAYS_OUT):
            Outbox(db).relay(log)
        assert Outbox(db).relay(open_log(nats_location)) == 1
    assert contents(log) == [b"a"]


def test_a_refused_copy_can_be_run_again(folder, nats_location, unstated, open_log):
    open_log(folder).add(b"a").result()
    with pytest.raises(ConfigError, match=BOTH_WAYS_OUT):
        kvlog.copy(folder, unstated)
    assert kvlog.copy(folder, nats_location).messages == 1


def test_a_logging_handler_is_refused_before_it_drops_records(unstated, open_log):
    with pytest.raises(ConfigError, match=BOTH_WAYS_OUT):
        Handler(open_log(unstated))


def test_a_kafka_producer_is_told_not_to_try_again(unstated):
    with Broker(unstated) as broker, contextlib.closing(Wire(broker.bootstrap_servers)) as wire:
        wire.create()
        assert wire.produce(batch(record())) == "POLICY_VIOLATION"
        assert "sync=always" in wire.answers[0].error_message


@pytest.mark.parametrize("sync", [True, False])
def test_the_statement_is_checked_where_servers_tell(own_server, nodes, open_log, sync):
    server = own_server(nodes, sync=sync, config=TOLD_BY_THE_SYSTEM_ACCOUNT)
    log = open_log(server.url_with(sync="always"))
    refusal = pytest.raises(ConfigError, match=r"server 'n\d' reports another.*durable=False")
    with contextlib.nullcontext() if sync else refusal:
        log.add(b"a").result()
    assert contents(log) == [b"a"] * sync


@pytest.mark.parametrize("setting", [{"storage": "memory"}, {"persist_mode": "async"}], ids=str)
def test_a_stream_that_never_syncs_is_refused(nats_location, open_log, setting):
    open_log(nats_location).close()
    operator = Operator(nats_location)
    stream = operator.lane_stream
    config = operator.api(f"INFO.{stream}")["config"] | setting | {"num_replicas": 1}
    operator.api(f"DELETE.{stream}")
    if not setting.items() <= operator.api(f"CREATE.{stream}", **config)["config"].items():
        pytest.skip("this server does not have the setting")
    with pytest.raises(ConfigError, match=f"its stream {stream} has"):
        open_log(nats_location).add(b"a").result()
