"""A row and its message are committed together, or not at all."""

import contextlib
import sqlite3

import kvlog

with (
    kvlog.LogManager("data") as manager,
    contextlib.closing(sqlite3.connect("app.db")) as db,
):
    signups = manager.open_log("signups", codec=kvlog.TextCodec())
    db.execute("CREATE TABLE IF NOT EXISTS users (name TEXT PRIMARY KEY)")

    for name in "ada", "grace", "ada":
        try:
            with db:
                signups.add(name, key=name, persistor=kvlog.Outbox(db))
                db.execute("INSERT INTO users VALUES (?)", (name,))
        except sqlite3.IntegrityError:
            print(f"{name} is taken, so that message was rolled back")

    print("relayed", kvlog.Outbox(db).relay(signups))
    for message in signups.read():
        print("welcome,", message.value)
