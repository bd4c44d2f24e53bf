"""Made `format-2.tar.gz`: a log that uses all that format 2 adds. It is never replaced either."""

import tarfile
import tempfile
from pathlib import Path

from kvlog_store.format.frames import Body, ExtendedBody, encode_frame
from kvlog_store.records import LogIdentity, Progress, StoredOptions
from tests.data.make_format_1 import START_US, anonymous
from tests.support.formats import opened
from tests.support.stores import append_to

OPTIONS = StoredOptions(partitions=4, partitioner="murmur2")
IDENTITY = LogIdentity(format=2, id="5f0c1e7a9b3d4c2e8a6f1d0b7c9e3a42", upgraded=True)
RAW = [("via", b"a"), ("via", b"\xff"), ("empty", None)]
BODIES = [
    Body("s", 0, [b"plain"], b"a", headers=[{"trace": "é"}]),
    ExtendedBody("s", 1, [b"raw", b"none"], b"a", raw_headers=[RAW, None]),
    ExtendedBody("s", 3, [b"1970", b"now"], b"a", event_times=[1, None]),
    ExtendedBody("s", 5, [b"sparse", b"x" * 9000], b"a", offsets=[1, 4]),
    ExtendedBody(
        "s", 7, [b"once", b""], b"a", tombstones=[False, True], idempotency_keys=["i", None]
    ),
]


def write(location):
    with opened(location, "Orders/Zürich", create=OPTIONS, identity=IDENTITY) as log:
        append_to(log, 0, [encode_frame(body, START_US + n) for n, body in enumerate(BODIES)])
        log.markers.create("Billing", [Progress(position=7), *[Progress()] * 3])


if __name__ == "__main__":
    archive = Path(__file__).with_name("format-2.tar.gz")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "x:gz") as tar:
        write(Path(scratch, "data"))
        tar.add(Path(scratch, "data"), "data", filter=anonymous)
