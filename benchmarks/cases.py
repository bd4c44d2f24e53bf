"""The table of cases. A slow contender gets fewer messages, so that no run takes long."""

from functools import partial

from benchmarks import (
    cluster,
    columns,
    consumers,
    costs,
    followers,
    jobs,
    keys,
    queues,
    slow_disk,
    standby,
    workers,
)
from benchmarks.compression import SHARE, json_batches, json_singles
from benchmarks.harness import MIB, Case
from benchmarks.processes import (
    FIRST,
    LONGEST,
    MEAN,
    OTHERS_MEAN,
    delivery,
    first_message,
    producers,
    waits,
)
from benchmarks.results import BARE, READS, WRITES, Target
from benchmarks.rivals import (
    Diskcache,
    Lmdb,
    LmdbWritemap,
    PersistQueue,
    Queuelib,
    Rocksdict,
    Sqlite,
    SqliteNormal,
)
from benchmarks.service import KvlogService, SqliteService, service
from benchmarks.stores import (
    Bare,
    Kvlog,
    KvlogBuffered,
    KvlogImmediate,
    KvlogPartitioned,
    KvlogQueue,
    KvlogQueueMany,
    KvlogUnwaited,
)
from benchmarks.throughput import (
    append_command,
    callbacks,
    keyed,
    only,
    scan,
    scan_with_keys,
    tasks,
    threads,
    write,
    write_and_scan,
    write_and_take,
)
from kvlog_store.build import COMPILED

K = 1000
LMDB = {"lmdb": Lmdb, "lmdb writemap": LmdbWritemap}
DATABASES = {**LMDB, "rocksdict": Rocksdict, "sqlite": Sqlite}
LARGE_READS = Target(0.4, ("lmdb",), measure=READS)
STORED_ON_RETURN = Target(1.5, ("lmdb" if COMPILED else "sqlite normal",))
FLAT = 1.25
"""A cost is flat if ten times the data raises it by less than this."""


def each(openers, contender, *arguments, **options):
    return {name: contender(opener, *arguments, **options) for name, opener in openers.items()}


def large(name, words, size, count, batch, targets=()):
    openers = {"kvlog": Kvlog, **DATABASES, BARE: partial(Bare, size=size)}
    contenders = each(openers, write_and_scan, count, batch=batch, size=size)
    return Case(name, f"{words} messages, {batch} a call, durable", contenders, list(targets))


def in_processes(opener, number):
    return producers(number, opener, 80 * K, durable=True, seconds=1.5)


def for_seconds(opener, **options):
    return waits(opener, 400 * K, seconds=5, beside=True, **options)


def growth(name, title, contenders):
    small, big = contenders
    targets = [Target(FLAT, (small,), big, measure, under=True) for measure in costs.PER_MESSAGE]
    targets += [Target(50, (), big, measure, under=True) for measure in costs.PAUSES]
    targets += [Target(100, (), big, "peak MB", under=True)]
    return Case(name, title, contenders, targets)


def idle(name, title, arrange, count):
    targets = [
        Target(2, measure=consumers.IDLE_CORE, under=True),
        Target(5, measure=consumers.THREADS, under=True),
    ]
    return Case(name, title, {"kvlog": consumers.idle(arrange, count)}, targets, most_rounds=1)


SERVICES = {"kvlog": KvlogService, "sqlite": SqliteService}
EVENT_STORES = {"kvlog": keys.KvlogEvents, "sqlite": keys.SqliteEvents}


def with_keys(suffix, words, count, upkeep_rounds):
    """The cases that are run at two sizes."""
    as_sqlite = [Target(1, ("sqlite",))]
    jobs = {"kvlog, index": "index", "kvlog, compact": "compact"}
    bulk = "sqlite, bulk insert"
    return [
        Case(
            f"conditional-{suffix}",
            f"One durable add with `expected_offset`, after {words}",
            each(EVENT_STORES, keys.one_at_a_time, count, ids=False),
            as_sqlite,
        ),
        Case(
            f"idempotent-{suffix}",
            f"One durable add with `idempotency_key`, after {words}",
            each(EVENT_STORES, keys.one_at_a_time, count, ids=True),
            as_sqlite,
        ),
        Case(
            f"idempotent-loop-{suffix}",
            f"Adds with `idempotency_key` in a loop, after {words}",
            each(EVENT_STORES, keys.in_a_loop, count, 100 * K),
            as_sqlite,
        ),
        Case(
            f"upkeep-{suffix}",
            f"Building the index and compacting, with {words} keys",
            {name: keys.upkeep(job, count) for name, job in jobs.items()}
            | {bulk: keys.bulk_insert(count)},
            [Target(300 * K, (), name, otherwise=Target(1, (bulk,), name)) for name in jobs]
            + [Target(150, (), name, "peak MB", under=True) for name in jobs],
            most_rounds=upkeep_rounds,
        ),
    ]


CASES = [
    Case(
        "service",
        "A service of 8 producers and 2 workers",
        each(SERVICES, service, 3),
        [Target(2, ("sqlite",))],
    ),
    Case(
        "service-forked",
        "The service, forked from one process",
        each(SERVICES, service, 3, forked=True),
        [Target(2, ("sqlite",))],
    ),
    Case(
        "service-paced",
        "The service at 1,000 events a second",
        each(SERVICES, service, 3, rate=K),
        [
            Target(1.25, ("sqlite",), measure="confirmation p50 ms", under=True),
            Target(1, ("sqlite",), measure="confirmation p99 ms", under=True),
            Target(1, ("sqlite",), measure="delivery p50 ms", under=True),
            Target(1, ("sqlite",), measure="delivery p99 ms", under=True),
        ],
    ),
    Case(
        "service-slow-disk",
        "The service with 1 ms added to each sync",
        each(SERVICES, service, 3),
        [Target(4, ("sqlite",))],
        server=slow_disk.library,
    ),
    Case(
        "batch",
        "`add_many` of 1,000, no sync",
        each({"kvlog": Kvlog, **DATABASES, BARE: Bare}, write, 300 * K, batch=K)
        | {"diskcache": write(Diskcache, 3 * K, batch=K), "queuelib": write(Queuelib, 100 * K)},
        [Target(2, (*DATABASES, "diskcache", "queuelib"))],
    ),
    Case(
        "batch-tiny",
        "`add_many` of 1,000, 6 bytes, no sync",
        {"kvlog": write(Kvlog, 1000 * K, batch=K, size=6)}
        | each(LMDB, write, 300 * K, batch=K, size=6)
        | {f"{name}, 100 bytes": write(LMDB[name], 300 * K, batch=K) for name in LMDB},
        [Target(7, tuple(f"{name}, 100 bytes" for name in LMDB))],
    ),
    Case(
        "batch-durable",
        "`add_many` of 1,000, durable",
        each({"kvlog": Kvlog, **DATABASES, BARE: Bare}, write, 200 * K, batch=K, durable=True)
        | {"diskcache": write(Diskcache, 3 * K, batch=K, durable=True)},
        [Target(0.8, (BARE,))],
    ),
    Case(
        "loop",
        "`add` in a loop, `send_delay=0.005`, one `flush`",
        {
            "kvlog": write(KvlogBuffered, 200 * K, durable=True),
            "queuelib": write(Queuelib, 200 * K),
        },
        [Target(4, ("queuelib",))],
    ),
    Case(
        "default",
        "`add` in a loop, default options, one `flush`",
        {
            "kvlog": write(KvlogUnwaited, 100 * K, durable=True),
            "lmdb": write(Lmdb, 100 * K),
            "sqlite normal": write(SqliteNormal, 15 * K),
        },
        [STORED_ON_RETURN],
    ),
    Case(
        "immediate",
        "`add`, immediate, no sync",
        each({"kvlog": KvlogImmediate, **DATABASES, BARE: Bare}, write, 100 * K)
        | {"sqlite": write(Sqlite, 15 * K), "sqlite normal": write(SqliteNormal, 15 * K)}
        | {"diskcache": write(Diskcache, K), "queuelib": write(Queuelib, 15 * K)},
        [STORED_ON_RETURN],
    ),
    Case(
        "busy",
        "`add` beside a busy thread, while another process adds 1,000 messages a second",
        {
            "kvlog": for_seconds(Kvlog, durable=True, busy=True),
            "kvlog, no busy thread": for_seconds(Kvlog, durable=True),
            "kvlog, immediate, no sync": for_seconds(KvlogImmediate, durable=False, busy=True),
        },
        [Target(0.1, measure=measure, under=True) for measure in (MEAN, OTHERS_MEAN)],
        most_rounds=3,
    ),
    Case(
        "checkpoints",
        "The wait of an `add` through checkpoints, 40 MB to 16 lanes",
        {"kvlog": waits(Kvlog, 400 * K, durable=True)},
        [Target(25, measure=LONGEST, under=True)],
    ),
    Case(
        "durable",
        "`add(…).result()`, durable",
        each({"kvlog": Kvlog, **DATABASES, BARE: Bare}, write, 600, durable=True)
        | each({"diskcache": Diskcache, "persist-queue": PersistQueue}, write, 200, durable=True),
        [Target(0.8, (BARE,))],
    ),
    Case(
        "threads",
        "`add(…).result()`, durable, from 32 threads",
        {"kvlog, 1 thread": threads(1, 600), "kvlog, 32 threads": threads(32, 6400)},
        [Target(5, ("kvlog, 1 thread",), "kvlog, 32 threads")],
    ),
    Case(
        "processes",
        "`add(…).result()`, durable, from 8 processes",
        {
            "kvlog, 1 process": in_processes(Kvlog, 1),
            "kvlog": in_processes(Kvlog, 8),
            "sqlite": in_processes(Sqlite, 8),
        },
        [Target(1.7, ("kvlog, 1 process",)), Target(3, ("sqlite",))],
    ),
    Case(
        "partitions",
        "`add(…).result()`, durable, from 8 processes to 16 partitions",
        each({"kvlog": KvlogPartitioned, "sqlite": Sqlite}, in_processes, 8),
        [Target(2.5, ("sqlite",))],
    ),
    Case(
        "tasks",
        "`await log.add`, durable",
        {"kvlog, 1 task": tasks(1, 600), "kvlog, 100 tasks": tasks(100, 20 * K)},
    ),
    Case("append", "`kvlog append` of a file", {"kvlog": append_command(500 * K)}),
    Case(
        "lanes",
        "500 buffered, keyed adds and a `flush`, durable",
        {
            "kvlog, 1 lane": keyed(1, 50 * K, flush_every=500),
            "kvlog, 64 lanes": keyed(64, 50 * K, flush_every=500),
        },
        [Target(0.33, ("kvlog, 1 lane",), "kvlog, 64 lanes")],
    ),
    Case(
        "scan",
        "`read_batches`, contents only",
        each(
            {"kvlog": Kvlog, "lmdb": Lmdb, "rocksdict": Rocksdict, "sqlite": Sqlite}, scan, 300 * K
        ),
        [Target(3, ("lmdb", "rocksdict", "sqlite"))],
    ),
    Case(
        "scan-singles",
        "`read_batches`, added one at a time",
        {"kvlog": scan(KvlogImmediate, 30 * K, batch=None), "lmdb": scan(Lmdb, 30 * K, batch=None)},
        [Target(1.2, ("lmdb",))],
    ),
    Case(
        "scan-keys",
        "`read_batches`, each message's key and content",
        each({"kvlog": KvlogBuffered, "lmdb": Lmdb}, scan_with_keys, 200 * K),
        [Target(1, ("lmdb",))],
    ),
    Case(
        "callback",
        "A callback for each `Message`, durable marker",
        {
            "kvlog": callbacks(300 * K),
            "lmdb": scan(Lmdb, 300 * K),
            "persist-queue": only(READS, write_and_take(PersistQueue, 200, durable=True)),
        },
        [Target(0.6, ("lmdb",))],
    ),
    Case(
        "poll",
        "`poll` and `commit`, durable marker",
        {"kvlog, poll": consumers.polls(300 * K), "kvlog, callback": callbacks(300 * K)},
        [Target(1, ("kvlog, callback",), "kvlog, poll")],
    ),
    *jobs.CASES,
    Case(
        "jobs-durable",
        "Durable jobs from one producer, from enqueueing to done",
        each({"kvlog": queues.KvlogJobs, "huey": queues.HueyJobs}, queues.durable_jobs, 3 * K),
        [Target(3, ("huey",))],
    ),
    *workers.CASES,
    Case(
        "follow",
        "500 consumers that each follow one key, of 10,000 messages a second",
        {
            "kvlog": followers.following(500, 10 * K, 2),
            "kvlog, a tenth of the traffic": followers.following(500, K, 2),
            "kvlog, a tenth of the consumers": followers.following(50, 10 * K, 2),
        },
        [
            Target(2, (f"kvlog, a tenth of the {part}",), measure=followers.CORE, under=True)
            for part in ("traffic", "consumers")
        ],
    ),
    Case(
        "queue",
        "`DiskQueue`, one record a call",
        each({"kvlog": KvlogQueue, "queuelib": Queuelib}, write_and_take, 50 * K),
        [Target(0.8, ("queuelib",), measure=measure) for measure in (WRITES, READS)],
    ),
    Case(
        "queue-many",
        "`DiskQueue`, 1,000 records of 6 bytes a call",
        {
            "kvlog": write_and_take(KvlogQueueMany, 1000 * K, batch=K, size=6),
            "queuelib": write_and_take(Queuelib, 50 * K, size=6),
        },
        [Target(10, ("queuelib",), measure=measure) for measure in (WRITES, READS)],
    ),
    large("1k", "1 KiB", 1024, 32 * K, 100),
    large("64k", "64 KiB", 64 * 1024, 512, 16, [LARGE_READS]),
    large("16m", "16 MiB", 16 * MIB, 4, 1, [LARGE_READS]),
    Case(
        "keys",
        "Buffered `add` in a loop with 10,000 keys",
        {"kvlog, 1 lane": keyed(1, 100 * K), "kvlog, 16 lanes": keyed(16, 100 * K)},
        [Target(0.5, ("kvlog, 1 lane",), "kvlog, 16 lanes")],
    ),
    Case(
        "two-batch",
        "Two producers: `add_many` of 1,000, no sync",
        {
            "kvlog, 1 process": producers(1, Kvlog, 600 * K, batch=K),
            "kvlog, 2 processes": producers(2, Kvlog, 600 * K, batch=K),
        },
        [Target(1, ("kvlog, 1 process",), "kvlog, 2 processes")],
    ),
    Case(
        "delivery",
        "Delivery from another process, 1,000 messages a second",
        {
            "kvlog, immediate, no sync": delivery(KvlogImmediate, 3 * K, durable=False),
            "kvlog, default options": delivery(Kvlog, 3 * K, durable=True),
        },
        [Target(5, (), "kvlog, immediate, no sync", "p99 ms", under=True)],
    ),
    Case(
        "first",
        "The first message from another process after a quiet second",
        {
            "kvlog, immediate, no sync": first_message(KvlogImmediate, 4, durable=False),
            "kvlog, default options": first_message(Kvlog, 3, durable=True),
        },
        [Target(2, (), "kvlog, immediate, no sync", FIRST, under=True)],
    ),
    Case(
        "idle",
        "An idle subscription of 64 lanes",
        {"kvlog": costs.idle},
        [Target(0.2, measure="% of a core", under=True)],
    ),
    idle("idle-consumers", "200 idle consumers on 4 lanes", consumers.waiting_consumers, 200),
    idle("idle-logs", "1,000 written logs with a `ttl`, idle", consumers.written_logs, K),
    idle(
        "idle-markers", "500 markers with `delete_when_read`, idle", consumers.unread_markers, 500
    ),
    Case(
        "seek",
        "Reading from a place in 10 million messages",
        {"kvlog": consumers.seeks(10 * K)},
        [Target(10, measure=measure, under=True) for measure in consumers.SEEKS],
    ),
    growth(
        "many-messages",
        "From 1 to 10 million messages",
        {"kvlog, 1 million": costs.growth(K, K), "kvlog, 10 million": costs.growth(10 * K, K)},
    ),
    growth(
        "many-files",
        "From 300 to 3,000 files",
        {
            "kvlog, 300 files": costs.growth(300, 100, file_each=True),
            "kvlog, 3,000 files": costs.growth(3 * K, 100, file_each=True),
        },
    ),
    Case(
        "lookup",
        "Reading one key's 32 events",
        {
            "kvlog, 200,000": keys.lookup(keys.KvlogEvents, 200 * K),
            "kvlog, 2 million": keys.lookup(keys.KvlogEvents, 2000 * K),
            "kvlog, 2 million, 16 lanes": keys.lookup(keys.KvlogEvents, 2000 * K, partitions=16),
            "sqlite, 200,000": keys.lookup(keys.SqliteEvents, 200 * K),
            "sqlite, 2 million": keys.lookup(keys.SqliteEvents, 2000 * K),
        },
        [
            Target(5, (), "kvlog, 200,000", "lookup ms", under=True),
            Target(5, (), "kvlog, 2 million", "lookup ms", under=True),
            Target(5, (), "kvlog, 2 million, 16 lanes", "lookup ms", under=True),
            Target(FLAT, ("kvlog, 200,000",), "kvlog, 2 million", "lookup ms", under=True),
            Target(1 / 0.7, ("sqlite, 2 million",), "kvlog, 2 million", "lookup ms", under=True),
        ],
    ),
    Case(
        "get",
        "`get` of one key",
        {"kvlog, 1 lane": keys.gets(1, 50), "kvlog, 512 lanes": keys.gets(512, 50)},
        [Target(3, ("kvlog, 1 lane",), "kvlog, 512 lanes", "ms", under=True)],
    ),
    *with_keys("200k", "200,000", 200 * K, upkeep_rounds=3),
    *with_keys("2m", "2 million", 2000 * K, upkeep_rounds=1),
    Case(
        "zstd",
        "JSON lines, 1,000 a call, durable",
        {"kvlog, zstd": json_batches(500 * K, "zstd"), "kvlog": json_batches(500 * K, None)},
        [
            Target(0.2, ("kvlog",), "kvlog, zstd", "bytes each", under=True),
            Target(0.5, ("kvlog",), "kvlog, zstd", WRITES),
            Target(0.5, ("kvlog",), "kvlog, zstd", READS),
        ],
    ),
    Case(
        "zstd-singles",
        "Disk space of JSON events that were added one at a time, with zstd",
        {"kvlog": json_singles(100 * K)},
        [Target(0.5, measure=SHARE, under=True)],
        most_rounds=1,
    ),
    Case(
        "disk",
        "Disk space of a batched message, beyond its content",
        {"kvlog": costs.disk},
        [Target(5, measure="extra bytes", under=True)],
        most_rounds=1,
    ),
    Case(
        "import",
        "`import kvlog`",
        {"kvlog": costs.importing},
        [Target(150, measure="ms", under=True)],
    ),
    columns.CASE,
    *standby.CASES,
    Case(
        "nats",
        "A NATS cluster of three nodes",
        {
            "kvlog": cluster.through_kvlog(KvlogBuffered, 200 * K),
            "kvlog, default options": cluster.through_kvlog(KvlogUnwaited, 2 * K),
            "nats-py": cluster.plain(10 * K),
        },
        [Target(10, ("nats-py",), measure=WRITES), Target(20, ("nats-py",), measure=READS)],
        server=cluster.three_nodes,
    ),
    Case(
        "nats-lanes",
        "Buffered `add` in a loop with 10,000 keys, on a NATS cluster of three nodes",
        {"kvlog, 1 lane": keyed(1, 200 * K), "kvlog, 16 lanes": keyed(16, 200 * K)},
        [Target(0.5, ("kvlog, 1 lane",), "kvlog, 16 lanes")],
        server=cluster.three_nodes,
    ),
]
