"""Outbox tables and `DiskQueue` files that this kvlog shares with its first release."""

import pytest

from kvlog import DiskQueue, LogManager
from tests.compatibility.conftest import finish, next_line
from tests.support.formats import create_format_1
from tests.support.postgres import postgres  # noqa: F401

CONNECT = """
log = LogManager(sys.argv[1]).open_log("log")
if sys.argv[2].startswith("postgresql://"):
    from psycopg import connect
else:
    from sqlite3 import connect
db = connect(sys.argv[2])
"""
STAGE = f"""{CONNECT}
for n, (key, headers) in enumerate([(None, None), ("k", {{"é": "v"}}), (b"\\xff", {{}})]):
    m = log.add(b"%d" % n, key=key, headers=headers, persistor=Outbox(db)).result()
    print(m.content, m.key, dict(m.headers), m.sender_id, m.id)
db.commit()
"""


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "app.db"
    return request.getfixturevalue("postgres").new_url()


def test_rows_of_both_are_relayed_from_a_table_that_either_made(both, folder, database):
    create_format_1(folder)
    staged = [line for release in both for line in release.run(STAGE, folder, database)]
    assert both[1].run(f"{CONNECT}print(Outbox(db).relay(log))", folder, database) == ["6"]
    with LogManager(folder) as manager:
        found = manager.open_log("log").read()
        lines = [f"{m.content} {m.key} {dict(m.headers)} {m.sender_id} {m.id}" for m in found]
    assert sorted(lines) == sorted(staged)


def test_a_queue_of_one_is_taken_over_by_the_other(both, tmp_path):
    fill = """
        with DiskQueue(sys.argv[1]) as queue:
            queue.enqueue_many(bytes([n]) * (n * 40) for n in range(100))
            queue.dequeue_many(30)
    """
    empty = """
        with DiskQueue(sys.argv[1]) as queue:
            expected = [bytes([n]) * (n * 40) for n in range(30, 100)]
            print(queue.num_items, queue.dequeue_many(200) == expected)
    """
    both[0].run(fill, tmp_path / "queue")
    assert both[1].run(empty, tmp_path / "queue") == ["100 True"]


SHARER = """
with DiskQueue(sys.argv[1]) as queue:
    queue.enqueue_many(b"%s %d" % (sys.argv[2].encode(), n) for n in range(50))
    print("ready")
    sys.stdin.readline()
    taken = []
    for n in range(50, 2000):
        queue.enqueue(b"%s %d" % (sys.argv[2].encode(), n) + b" " * (n % 700))
        taken.append(queue.dequeue().decode().strip())
        if n % 400 == 0:
            queue.sync()
print(*taken, sep="\\n")
"""


def test_both_use_one_queue_at_once(old, new, tmp_path):
    path = tmp_path / "queue"
    sharers = [old.start(SHARER, path, "old"), new.start(SHARER, path, "new")]
    assert [next_line(sharer) for sharer in sharers] == ["ready"] * 2
    for sharer in sharers:
        print(file=sharer.stdin, flush=True)
    shares = [finish(sharer) for sharer in sharers]
    with DiskQueue(path) as queue:
        shares.append([record.decode().strip() for record in queue.dequeue_many(1000)])
    for name in ("old", "new"):
        numbers = [[int(r.split()[1]) for r in share if r.startswith(name)] for share in shares]
        assert all(share == sorted(share) for share in numbers)
        assert sorted(number for share in numbers for number in share) == [*range(2000)]
