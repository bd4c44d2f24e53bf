"""Bills orders: python -m shop.billing. Start as many as you like."""

import contextlib
import logging
import signal
import sqlite3

import kvlog

from .orders import CODEC, HOME, LOCATION, PARTITIONS, Order

SCHEMA = """
CREATE TABLE IF NOT EXISTS billed (sender_id TEXT, id INTEGER, PRIMARY KEY (sender_id, id));
CREATE TABLE IF NOT EXISTS balances (customer TEXT PRIMARY KEY, cents INTEGER NOT NULL);
"""
RECORD = "INSERT INTO billed VALUES (?, ?) ON CONFLICT DO NOTHING"
CHARGE = """INSERT INTO balances VALUES (?, ?)
    ON CONFLICT (customer) DO UPDATE SET cents = cents + excluded.cents"""


class Billing:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def read_batch(self, messages: kvlog.Batch[Order]) -> None:
        with self._db:  # the record and the charge commit together, or neither does
            for message in messages:
                if self._db.execute(RECORD, (message.sender_id, message.id)).rowcount:
                    self._db.execute(CHARGE, (message.value.customer, message.value.cents))


def main() -> None:
    logging.basicConfig(level=logging.INFO)
    HOME.mkdir(parents=True, exist_ok=True)
    # Each lane has a thread, but with the default concurrency of 1 they take turns.
    db = sqlite3.connect(HOME / "billing.db", timeout=30, check_same_thread=False)
    with contextlib.closing(db), kvlog.LogManager(LOCATION, sender_id="billing") as manager:
        db.executescript(SCHEMA)
        orders = manager.open_log("orders", partitions=PARTITIONS, codec=CODEC)
        marker = kvlog.ReadMarker.from_identifier_or_start("billing")
        subscription = orders.register_reader(marker, Billing(db))
        for stop in signal.SIGINT, signal.SIGTERM:
            signal.signal(stop, lambda *_: subscription.close())
        print("billing", flush=True)
        subscription.wait()


if __name__ == "__main__":
    main()
