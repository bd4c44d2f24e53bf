"""Made `nats-format-N.json.gz`: the streams that a release stored, and what it read from them.

Its arguments are N and a PYTHONPATH with that release. The files are never replaced.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.nats.verbs import Operator
from tests.support.nats_cluster import NatsCluster

WRITE = """
import sys
from kvlog import LogManager, ReadMarker

def handle(message):
    if message.content == b"poison":
        raise ValueError("no")

assert hasattr(LogManager, "upgrade_log") == (sys.argv[2] == "2")
with LogManager(sys.argv[1]) as manager:
    later = {"compression": "zstd"} if sys.argv[2] == "2" else {}
    log = manager.open_log("Orders/Zürich", partitions=2, **later)
    log.add(b"poison", "a", headers={"trace": "é"}).result()
    with log.transaction("b") as transaction:
        transaction.add(b"one")
        transaction.add(b"two")
    marker = ReadMarker.from_identifier_or_start("Billing")
    with log.register_reader(marker, handle, max_attempts=1) as subscription:
        subscription.wait_until_caught_up(30)
    log.add_many([b"unread", b""], "c").result()
    if later:
        log.add(b"once", "d", idempotency_key="i").result()
        log.delete("d").result()
    trimmed = manager.open_log("trimmed", max_bytes=65536, when_full="drop_oldest")
    for n in range(20):
        trimmed.add(bytes([n]) * 5000).result()
    manager.open_log("split").add(b"large" * 120_000).result()
    manager.open_log("deleted").close()
    manager.delete_log("deleted")
"""
READ = """
import hashlib, json, sys
from kvlog import LogManager

def described(log):
    messages = [
        [m.partition, m.sender_id, m.id, str(m.timestamp), repr(m.key), dict(m.headers)]
        + [hashlib.sha256(m.content or b"").hexdigest()]
        for m in log.read()
    ]
    return sorted(messages), {name: each.lag for name, each in log.status().markers.items()}

with LogManager(sys.argv[1], read_only=sys.argv[2] == "read-only") as manager:
    print(json.dumps({name: described(manager.open_log(name)) for name in manager.log_names()}))
"""


def dump(operator, stream):
    info = operator.api(f"INFO.{stream}", deleted_details=True)
    state = info["state"]
    seqs = range(state["first_seq"], state["last_seq"] + 1) if state["messages"] else ()
    kept = [seq for seq in seqs if seq not in state.get("deleted", ())]
    messages = [operator.api(f"MSG.GET.{stream}", seq=seq)["message"] for seq in kept]
    return {"config": info["config"], "messages": messages}


def make(number, release):
    with tempfile.TemporaryDirectory() as scratch, NatsCluster(scratch, 1) as server:

        def run(code, argument):
            command = [sys.executable, "-P", "-c", code, f"{server.plain_url}?prefix=PREFIX"]
            environment = os.environ | {"PYTHONPATH": release}
            return subprocess.check_output([*command, argument], env=environment)

        run(WRITE, number)
        operator = Operator(server.url_with(prefix="PREFIX"))
        streams = [dump(operator, stream) for stream in operator.stream_names()]
        return {"streams": streams, "read": json.loads(run(READ, "read-only"))}


if __name__ == "__main__":
    stored = json.dumps(make(*sys.argv[1:])).encode()
    with open(Path(__file__).with_name(f"nats-format-{sys.argv[1]}.json.gz"), "xb") as file:
        file.write(gzip.compress(stored, mtime=0))
