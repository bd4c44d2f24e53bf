import pytest

from kvlog_store.folder import tables
from kvlog_store.folder.positions import INLINE_BYTES, STORED
from kvlog_store.records import MAX_ERROR_BYTES, MarkerRecord, Progress, RowLog, Stuck
from kvlog_store.released_markers import current
from kvlog_store.rows import decode_rows
from tests.support.processes import run


def test_a_row_is_old_or_new_wherever_a_file_size_limit_stops_its_write(tmp_path):
    done = run(
        """
        import contextlib, resource
        from kvlog_store.folder.tables import ROW_BYTES, Table

        table = Table(sys.argv[1], str)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        for limit in range(ROW_BYTES):
            table.write(0, "a" * 400, None)
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
            with contextlib.suppress(OSError):
                table.write(0, "b" * 400, None)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            print(table.read(0))
        """,
        tmp_path / "table",
    )
    assert set(done.stdout.split()) == {"a" * 400, "b" * 400}


def test_the_largest_record_of_a_marker_fits_a_sector():
    most = 2**63 - 1
    progress = Progress(
        **dict.fromkeys(("position", "ahead", "missed", "handled"), most),
        error="e" * MAX_ERROR_BYTES,
        stuck=Stuck(most, most),
        row_log=RowLog(most, most, 2**64 - 1),
        recent_rows=bytes(INLINE_BYTES - MAX_ERROR_BYTES),
    )
    record = MarkerRecord(progress=progress, owner="o" * 80, epoch=most)
    assert tables.decode_row(tables.encode_row(record), STORED) == record


@pytest.mark.parametrize(
    ("text", "error", "state"),
    [
        ("é" * 120, "é" * 120, {}),
        ("[recovering]", None, {"recovering": True}),
        (
            "E [stuck at 9 since 1970-01-01T00:00:01.000Z] [recovering]",
            "E",
            {"stuck": (9, 10**6), "recovering": True},
        ),
        ("no offset has been committed", None, {"uncommitted": True}),
    ],
)
def test_a_released_record_keeps_its_position_attempts_and_error(text, error, state):
    old = {"position": 7, "attempts": 3, "last_error": text, "missed": 2}
    row = tables.encode_row({"progress": old, "owner": "o" * 69, "epoch": 4})
    record = current(tables.decode_row(row, STORED))
    assert tables.decode_row(tables.encode_row(record), STORED) == record
    assert list(decode_rows(record.progress, b"").items()) == [(7, 0, 3, error)]
    for name, value in {"position": 7, "missed": 2, "handled": 5, **state}.items():
        assert getattr(record.progress, name) == value
