"""What the soak's processes did and saw, in one order.

Every process appends to one file, with one write for each entry. So if an entry stands before
another, what it reports as done was done before whatever the other announces. A process that is
killed can leave half an entry, which counts as not written.
"""

import collections
import contextlib
import json
import os
import types


class Ledger:
    def __init__(self, path):
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def record(self, kind, **fields):
        """Takes no lock, so it is safe in threads, forked children and signal handlers."""
        os.write(self._fd, b"\n" + json.dumps({"kind": kind, **fields}).encode())

    def close(self):
        os.close(self._fd)


def read_ledger(path):
    """The entries of each kind, as objects. An entry's `at` is its place in the ledger."""
    entries = collections.defaultdict(list)
    for at, line in enumerate(path.read_bytes().split(b"\n")):
        with contextlib.suppress(ValueError):
            entry = types.SimpleNamespace(at=at, **json.loads(line))
            entries[entry.kind].append(entry)
    return entries
