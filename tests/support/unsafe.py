"""What must hold on a file system that kvlog does not write to, be it real or pretended."""

import textwrap

from tests.support.damage import snapshot
from tests.support.processes import run

OVERRIDE = "KVLOG_ALLOW_UNSAFE_FILE_SYSTEM"

FILL = """
    with LogManager(sys.argv[1]) as manager:
        log = manager.open_log("log")
        log.add(b"kept", "key").result()
        log.drain(ReadMarker.from_identifier_or_start("m"), id)
    DiskQueue(sys.argv[1] + "/queue.dq").close()
"""

_REFUSED_BUT_READABLE = f"""
    unsafe, local, kind = sys.argv[1:]
    for write in (
        lambda: LogManager(unsafe).open_log("log"),
        lambda: LogManager(unsafe).delete_log("log"),
        lambda: LogManager(unsafe + "/not/there/yet").open_log("log"),
        lambda: repair(unsafe),
        lambda: DiskQueue(unsafe + "/queue.dq"),
        lambda: DiskQueue(unsafe + "/new/queue.dq"),
        lambda: (copy(unsafe, local), copy(local, unsafe + "/copy")),
    ):
        try:
            write()
        except ConfigError as error:
            for words in (unsafe, kind, "local disk", "named volume", "{OVERRIDE}=1"):
                assert words in str(error), error
        else:
            raise AssertionError(f"line {{write.__code__.co_firstlineno}} was not refused")
    assert verify(unsafe).ok
    for location in (unsafe, local):
        with LogManager(location, read_only=True) as manager:
            log = manager.open_log("log")
            assert [message.content for message in log.read()] == [b"kept"]
            assert log.get("key").content == b"kept"
"""


def check_refused_but_readable(unsafe, local, kind, setup=""):
    """`unsafe` has what `FILL` makes."""
    before = snapshot(unsafe)
    run(textwrap.dedent(setup) + textwrap.dedent(_REFUSED_BUT_READABLE), unsafe, local, kind)
    assert snapshot(unsafe) == before
