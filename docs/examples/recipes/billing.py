"""Charges each order exactly once. Run as many of these workers as you like."""

import contextlib
import signal
import sqlite3

from shop import CODEC, HOME, LOCATION, PARTITIONS, Order

import kvlog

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
                    print("charging", message.value.customer, message.value.cents)


def main() -> None:
    HOME.mkdir(parents=True, exist_ok=True)
    # kvlog calls the reader on a thread of its own, and by default makes one call at a time.
    db = sqlite3.connect(HOME / "billing.db", timeout=30, check_same_thread=False)
    with contextlib.closing(db), kvlog.LogManager(LOCATION, sender_id="billing") as manager:
        db.executescript(SCHEMA)
        orders = manager.open_log("orders", partitions=PARTITIONS, codec=CODEC)
        marker = kvlog.ReadMarker.from_identifier_or_start("billing")
        orders.register_reader(marker, Billing(db)).wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # treat SIGTERM like Ctrl-C
    with contextlib.suppress(KeyboardInterrupt):
        main()
