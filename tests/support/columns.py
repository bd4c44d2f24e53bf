"""Compares Arrow's tables with messages."""

NAMES = ["lane", "offset", "timestamp", "event_time", "key", "content", "headers", "deleted"]


def rows_of(table):
    """Lane by lane, each in the table's order."""
    table.validate(full=True)
    assert table.column_names == NAMES
    rows = [row | {"headers": dict(row["headers"])} for row in table.to_pylist()]
    return sorted(rows, key=lambda row: row["lane"])


def expected(messages):
    in_lanes = sorted(messages, key=lambda message: message.lane)
    return [{name: getattr(message, name) for name in NAMES} for message in in_lanes]
