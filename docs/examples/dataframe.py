"""Loads a log of JSON messages into a polars dataframe. It needs `pip install polars`."""

import polars

from kvlog import JsonCodec, LogManager

# Without a schema, polars guesses from the first rows, and would take these totals for integers.
ORDER = polars.Struct({"customer": polars.String, "total": polars.Float64})
COLUMNS = {"key": polars.Binary, "time": polars.Datetime("us", "UTC"), "order": polars.Binary}


def load(log, since=None):
    """A row for each message, in the order of the log. Tombstones have no content, and no row."""
    rows = [(m.key, m.event_time, m.content) for m in log.read(since) if not m.deleted]
    return (
        polars.DataFrame(rows, schema=COLUMNS, orient="row")
        .with_columns(
            polars.col("key").cast(polars.String),
            polars.col("order").cast(polars.String).str.json_decode(ORDER),
        )
        .unnest("order")
    )


if __name__ == "__main__":
    with LogManager("./data") as manager:
        orders = manager.open_log("orders", partitions=4, codec=JsonCodec())
        for number in range(1000):
            total = 10 if number < 500 else 10.5
            orders.add(
                {"customer": f"customer-{number % 2}", "total": total}, key=f"order-{number}"
            )
        orders.delete("order-0")

    # A read-only manager changes nothing, and is safe beside the programs that write.
    with LogManager("./data", read_only=True) as manager:
        table = load(manager.open_log("orders", create=False))

    totals = table.group_by("customer").agg(polars.col("total").sum()).sort("customer")
    print(totals)
    assert totals.rows() == [("customer-0", 5125.0), ("customer-1", 5125.0)]
    assert table["key"].to_list() == [f"order-{number}" for number in range(1000)]
