"""Made `format-1.tar.gz`: a log that uses every part of the format, and a list of what it holds.

Later releases must open that archive as it is, so this refuses to replace it.
"""

import json
import tarfile
import tempfile
from pathlib import Path

from kvlog_store.folder.store import FolderStore
from kvlog_store.format.frames import Body, encode_frame
from kvlog_store.records import LogIdentity, Progress, StoredOptions
from tests.support.stores import append_to

MINUTE_US = 60_000_000
START_US = 28_333_333 * MINUTE_US
OPTIONS = StoredOptions(
    partitions=2, buckets=2, timeslice=60.0, max_bytes=10**7, when_full="drop_oldest"
)


def write(location):
    """Returns [partition, bucket, time, sender, id, key, headers, content] for each message."""
    store = FolderStore(str(location), read_only=False)
    log = store.open_log("Orders/Zürich", OPTIONS, store.timeouts, LogIdentity())
    expected = []

    def append(lane, after_us, body, ids, keys=None):
        append_to(log, lane, [encode_frame(body, START_US + after_us)])
        for index, content in enumerate(body.contents if ids else ()):
            headers = (body.headers and body.headers[index]) or {}
            origin = [*divmod(lane, 2), START_US + after_us, body.sender, ids[index]]
            expected.append([*origin, keys and keys[index], headers, content.decode()])

    append(0, 0, Body("a", 0, [b"trimmed"]), None)
    append(0, MINUTE_US, Body("a", 1, [b"read", b"", b"unread"]), [1, 2, 3])
    append(0, MINUTE_US + 1, Body("a", 4, [b"0123456789" * 1300], b"one"), [4], ["one"])
    log.skip_to(0, 9)
    append(0, MINUTE_US - 5, Body("b", 7, [b"late", b"later"], id_step=2), [7, 9])
    append(0, 2 * MINUTE_US, Body("b", 11, [b"redriven"], audience="Billing"), None)
    log.drop_before(0, 1)
    mixed = Body("c", [5, 8], [b"x", b"y"], [b"k", None], headers=[None, {"trace": "é"}])
    append(3, 3, mixed, [5, 8], ["k", None])
    stuck = Progress(position=2, attempts=2, last_error="KeyError: 7", missed=1)
    log.markers.create("Billing", [stuck, Progress(), Progress(), Progress(position=2)])
    log.markers.create("audit", [Progress()] * 4)
    log.close()
    return expected


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive = Path(__file__).with_name("format-1.tar.gz")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "x:gz") as tar:
        Path(scratch, "expected.json").write_text(json.dumps(write(Path(scratch, "data"))))
        for name in ("data", "expected.json"):
            tar.add(Path(scratch, name), name, filter=anonymous)
