"""kvlog and plain nats-py on one three-node cluster, each with three replicas in files."""

import asyncio
import contextlib

import nats

from benchmarks.data import check, messages
from benchmarks.harness import Unavailable
from benchmarks.results import READS, WRITES
from tests.support.nats_cluster import NO_SERVER, NatsCluster, find_server


@contextlib.contextmanager
def three_nodes(folder):
    if find_server() is None:
        raise Unavailable(NO_SERVER)
    with NatsCluster(folder / "nats", sync=False) as cluster:
        yield cluster.url_with(replicas=3)


@contextlib.contextmanager
def one_node(folder):
    """It syncs each message, as a durable log needs."""
    if find_server() is None:
        raise Unavailable(NO_SERVER)
    with NatsCluster(folder / "nats", 1) as server:
        yield server.url


def through_kvlog(opener, count):
    def contender(run):
        contents = messages(run.scaled(count))
        with opener(run.server, False) as store, run.timed():
            store.write_each(contents)
        written = len(contents) / run.seconds
        with opener(run.server, False) as store:
            with run.timed():
                read = [message.content for message in store.log.read()]
            store.db.delete_log(store.log.name)
        check(read, contents)
        return {WRITES: written, READS: len(contents) / run.seconds}

    return contender


def plain(count):
    return lambda run: asyncio.run(_plain(run, messages(run.scaled(count))))


async def _plain(run, contents):
    hosts = run.server.removeprefix("nats://").partition("?")[0]
    servers = [f"nats://{host}" for host in hosts.split(",")]
    read, done = [], asyncio.Event()

    async def collect(message):
        read.append(message.data)
        if len(read) == len(contents):
            done.set()

    async with await nats.connect(servers) as connection, asyncio.timeout(120):
        jetstream = connection.jetstream(timeout=30)
        await jetstream.add_stream(name="plain", subjects=["plain"], num_replicas=3)
        with run.timed():
            acks = [await jetstream.publish_async("plain", content) for content in contents]
            await jetstream.publish_async_completed()
        written = len(contents) / run.seconds
        for ack in acks:
            ack.result()
        with run.timed():
            subscription = await jetstream.subscribe(
                "plain", stream="plain", cb=collect, ordered_consumer=True
            )
            await done.wait()
        await subscription.unsubscribe()
        await jetstream.delete_stream("plain")
    check(read, contents)
    return {WRITES: written, READS: len(contents) / run.seconds}
