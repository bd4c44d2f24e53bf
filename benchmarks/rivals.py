"""The other libraries. docs/internals/benchmarks.md gives the reason for each setting."""

import operator
import sqlite3

import diskcache
import lmdb
import persistqueue
import queuelib
import rocksdict

from benchmarks.stores import Store


class Keyed(Store):
    def prepare_each(self, contents):
        return [(index.to_bytes(8, "big"), content) for index, content in enumerate(contents)]


class Lmdb(Keyed):
    writemap = False

    def __init__(self, path, durable):
        self.db = lmdb.open(
            path,
            map_size=1 << 30,
            sync=durable,
            metasync=durable,
            writemap=self.writemap,
            meminit=False,
        )

    def write_each(self, pairs):
        begin = self.db.begin
        for key, content in pairs:
            with begin(write=True) as transaction:
                transaction.put(key, content, append=True)

    def write_batches(self, batches):
        for pairs in batches:
            with self.db.begin(write=True) as transaction:
                transaction.cursor().putmulti(pairs, append=True)

    def scan(self):
        return self.db.begin().cursor().iternext(keys=False)

    def write_pairs(self, pairs):
        self.write_batches([pairs])

    def scan_pairs(self):
        return iter(self.db.begin().cursor())

    def visit_pairs(self):
        for key, content in self.scan_pairs():  # noqa: B007
            pass
        return key, content


class LmdbWritemap(Lmdb):
    writemap = True


class Rocksdict(Keyed):
    def __init__(self, path, durable):
        options = rocksdict.Options(raw_mode=True)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        options.set_write_buffer_size(256 << 20)  # no flush falls inside a run
        self.db = rocksdict.Rdict(path, options)
        self.writing = rocksdict.WriteOptions()
        self.writing.sync = durable
        self.db.set_write_options(self.writing)

    def write_each(self, pairs):
        db = self.db
        for key, content in pairs:
            db[key] = content

    def write_batches(self, batches):
        for pairs in batches:
            batch = rocksdict.WriteBatch(raw_mode=True)
            for key, content in pairs:
                batch[key] = content
            self.db.write(batch, self.writing)

    def scan(self):
        return self.db.values()


class Sqlite(Store):
    INSERT = "INSERT INTO log (content) VALUES (?)"
    unsynced = "OFF"

    def __init__(self, path, durable):
        self.db = sqlite3.connect(path, timeout=120, isolation_level=None)
        self.db.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = {"FULL" if durable else self.unsynced};
            PRAGMA mmap_size = {1 << 30};
            CREATE TABLE IF NOT EXISTS log (id INTEGER PRIMARY KEY, content BLOB);
        """)

    def prepare_each(self, contents):
        # sqlite3 binds a bytearray at once, but looks for an adapter for each bytes.
        return [(bytearray(content),) for content in contents]

    def write_each(self, rows):
        self.db.executemany(self.INSERT, rows)  # outside a transaction, each row is a commit

    def write_batches(self, batches):
        for rows in batches:
            self.db.execute("BEGIN")
            self.db.executemany(self.INSERT, rows)
            self.db.execute("COMMIT")

    def scan(self):
        return map(operator.itemgetter(0), self.db.execute("SELECT content FROM log ORDER BY id"))


class SqliteNormal(Sqlite):
    """It syncs only at its checkpoints."""

    unsynced = "NORMAL"


class Diskcache(Store):
    def __init__(self, path, durable):
        synchronous = 2 if durable else 0  # FULL or OFF
        self.db = diskcache.Cache(path, eviction_policy="none", sqlite_synchronous=synchronous)
        self.deque = diskcache.Deque.fromcache(self.db)

    def write_each(self, contents):
        self.deque.extend(contents)  # a commit for each

    def write_batches(self, batches):
        for batch in batches:
            with self.deque.transact():
                self.deque.extend(batch)

    def scan(self):
        return iter(self.deque)


class PersistQueue(Store):
    def __init__(self, path, durable):
        assert durable, "its SQLite queues always sync"
        self.db = persistqueue.SQLiteAckQueue(path)

    def write_each(self, contents):
        for content in contents:
            self.db.put(content)

    def scan(self):
        while self.db.size:
            item = self.db.get(block=False, raw=True)
            yield item["data"]
            self.db.ack(id=item["pqid"])


class Queuelib(Store):
    def __init__(self, path, durable):
        assert not durable, "it never syncs"
        self.db = queuelib.FifoDiskQueue(path)

    def write_each(self, contents):
        push = self.db.push
        for content in contents:
            push(content)

    def scan(self):
        return iter(self.db.pop, None)
