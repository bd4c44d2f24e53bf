import contextlib
import http.client

import freezegun
import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvlog import ConfigError, LogManager
from kvlog.prometheus import Collector
from tests.support.logs import drained, named, numbered
from tests.support.waiting import wait_for


@pytest.fixture
def serve():
    """Serves a collector on loopback, and returns a function that scrapes it."""
    with contextlib.ExitStack() as running:

        def serve(collector):
            registry = prometheus_client.CollectorRegistry()
            registry.register(collector)
            server, _ = prometheus_client.start_http_server(0, "127.0.0.1", registry)
            running.callback(server.server_close)
            running.callback(server.shutdown)
            return lambda: scrape(server.server_port)

        yield serve


def scrape(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        reply = connection.getresponse()
        assert reply.status == 200
        text = reply.read().decode()
    order = "log", "marker", "partition", "bucket"
    return {
        (
            sample.name,
            *(sample.labels[name] for name in order if name in sample.labels),
        ): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_every_figure(serve, manager, location):
    log = manager.open_log("log", buckets=2, max_bytes=10**7)
    log.add_many(numbered(4))
    drained(log)
    scraped = serve(Collector(location))
    assert scraped()["kvlog_marker_oldest_unread_age_seconds", "log", "m"] == 0
    log.add_many(numbered(6)).result()
    figures = scraped()
    assert 0 < figures.pop(("kvlog_marker_oldest_unread_age_seconds", "log", "m")) < 100
    assert figures == {
        ("kvlog_up",): 1,
        ("kvlog_log_up", "log"): 1,
        ("kvlog_log_messages", "log"): 10,
        ("kvlog_log_appended_messages_total", "log"): 10,
        ("kvlog_log_size_bytes", "log"): log.status().bytes,
        ("kvlog_log_max_bytes", "log"): 10**7,
        ("kvlog_log_lanes", "log"): 2,
        ("kvlog_log_standby", "log"): 0,
        ("kvlog_marker_lag_messages", "log", "m"): 6,
        ("kvlog_marker_waiting_messages", "log", "m"): 0,
        ("kvlog_marker_handled_messages_total", "log", "m"): 4,
        ("kvlog_marker_missed_messages_total", "log", "m"): 0,
        ("kvlog_marker_owners", "log", "m"): 0,
        ("kvlog_marker_failing_lanes", "log", "m"): 0,
        ("kvlog_marker_attempts", "log", "m"): 0,
        ("kvlog_marker_stuck_seconds", "log", "m"): 0,
    }


def test_a_stuck_reader_with_awkward_names_and_its_lanes(serve, folder):
    name, marker = 'a"} 1\nfake{x="\\', "é\n# HELP"
    with LogManager(folder) as manager:
        log = manager.open_log(name, buckets=2)
        log.add_many([b"1", b"not a number"])
        log.register_reader(named(marker), lambda message: int(message.content))
        wait_for(lambda: (status := log.status().markers[marker]).attempts and status.lag == 1)
        figures = serve(Collector(folder, lanes=True))()
        assert figures["kvlog_lane_size_bytes", name, "0", "1"] == log.status().lanes[1].bytes
    assert figures["kvlog_marker_owners", name, marker] == 1
    assert figures["kvlog_marker_failing_lanes", name, marker] == 1
    assert figures["kvlog_marker_attempts", name, marker] >= 1
    assert 0 < figures["kvlog_marker_stuck_seconds", name, marker] < 100
    assert figures["kvlog_lane_messages", name, "0", "1"] == 1
    assert [figures["kvlog_marker_lane_lag_messages", name, marker, "0", b] for b in "01"] == [0, 1]


def test_what_retention_removed_unread(serve, folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log", ttl=60)
        drained(log)
        with freezegun.freeze_time("2020-01-01"):
            log.add_many(numbered(3)).result()
        log.trim()
    figures = serve(Collector(folder))()
    assert figures["kvlog_marker_missed_messages_total", "log", "m"] == 3
    assert figures["kvlog_log_appended_messages_total", "log"] == 3
    assert figures["kvlog_log_messages", "log"] == 0


def test_chosen_logs_come_and_go_and_none_is_created(serve, folder):
    scraped = serve(Collector(folder, logs=["a", "a"]))
    assert scraped() == {("kvlog_up",): 1, ("kvlog_log_up", "a"): 0}
    assert not folder.exists()
    with LogManager(folder) as manager:
        manager.open_log("a")
        manager.open_log("b")
        assert {key[1] for key in scraped() if key[1:]} == {"a"}
        assert scraped()["kvlog_log_up", "a"] == 1
        manager.delete_log("a")
    assert scraped()["kvlog_log_up", "a"] == 0


def test_a_location_that_fails_is_a_zero_and_is_logged(serve, folder, caplog):
    scraped = serve(Collector(folder))
    folder.write_text("a file in the folder's place")
    assert scraped() == {("kvlog_up",): 0}
    assert "is a file" in caplog.text


def test_bad_arguments(folder):
    with pytest.raises(ConfigError, match="unknown kind of location"):
        Collector("ftp://data")
    with pytest.raises(TypeError, match="not one str"):
        Collector(folder, logs="orders")
    with LogManager(folder) as manager, pytest.raises(TypeError, match="a path or a URL"):
        Collector(manager)
