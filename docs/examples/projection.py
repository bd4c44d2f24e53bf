"""Keeps account balances in SQLite, from a log of payments: python projection.py [--follow]

The cursor is stored in the same transaction as the balances. So each payment counts exactly once,
however the process ends, and no table of the payments seen so far is needed. Run one at a time.
"""

import sqlite3
import sys

from kvlog import Cursor, JsonCodec, LogManager, ReadMarker

SCHEMA = """
CREATE TABLE IF NOT EXISTS balances (account TEXT PRIMARY KEY, cents INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS cursors (log TEXT PRIMARY KEY, cursor TEXT NOT NULL);
"""
ADD = "INSERT INTO balances VALUES (?, ?) ON CONFLICT DO UPDATE SET cents = cents + excluded.cents"


def project(log, database, timeout):
    """Apply payments until none has come for `timeout` seconds."""
    saved = database.execute("SELECT cursor FROM cursors WHERE log = ?", [log.name]).fetchone()
    start = ReadMarker.from_cursor(Cursor.parse(saved[0])) if saved else ReadMarker.from_start()
    with log.consumer(start) as consumer:
        while payments := consumer.poll(timeout=timeout):
            with database:
                database.executemany(ADD, [(p.key.decode(), p.value) for p in payments])
                place = (log.name, str(consumer.cursor))
                database.execute("REPLACE INTO cursors VALUES (?, ?)", place)


if __name__ == "__main__":
    database = sqlite3.connect("balances.db")
    database.executescript(SCHEMA)
    with LogManager("./data") as manager:
        log = manager.open_log("payments", partitions=4, codec=JsonCodec())
        project(log, database, timeout=None if "--follow" in sys.argv else 0)
    for account, cents in database.execute("SELECT * FROM balances ORDER BY account"):
        print(account, cents)
