"""confluent-kafka's consumer, set to be quick."""

import contextlib

import confluent_kafka

from tests.support.waiting import wait_for


def consumer(broker, group="g", **more):
    settings = {"bootstrap.servers": broker.bootstrap_servers, "group.id": group}
    settings |= {"auto.offset.reset": "earliest", "fetch.wait.max.ms": 20}
    settings |= {"heartbeat.interval.ms": 50, "session.timeout.ms": 6000}
    settings |= {name.replace("_", "."): value for name, value in more.items()}
    return contextlib.closing(confluent_kafka.Consumer(settings))


def take(source, count):
    got = []
    wait_for(lambda: got.extend(source.consume(count - len(got), 0.05)) or len(got) == count)
    assert [each.error() for each in got] == [None] * count
    return got
