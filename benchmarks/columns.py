"""The total of each customer's JSON orders in polars, from columns and row by row."""

import collections
import functools
import importlib.util
import time

from benchmarks.data import ReadBackError
from benchmarks.harness import Case, Unavailable, child, peak_megabytes
from benchmarks.results import RATE, Target
from kvlog import LogManager

STREAM, BY_ROW = "kvlog, stream alone", "kvlog, row by row"
_ORDER = b'{"id": "order-%d", "customer": "c%d", "total": %d}'


@functools.cache
def _orders(path, count):
    """Stores them, each with a key of its own, and returns the totals."""
    totals = collections.Counter()
    with LogManager(path) as manager:
        log = manager.open_log("orders", compression="zstd", durable=False, send_delay=0.05)
        for number in range(count):
            log.add(_ORDER % (number, number % 1000, number % 97), b"order-%d" % number)
            totals[f"c{number % 1000}"] += number % 97
    return dict(totals)


def _totals(polars, frame):
    order = polars.Struct({"customer": polars.String, "total": polars.Float64})
    orders = frame.select(polars.col("content").cast(polars.String).str.json_decode(order))
    totals = orders.unnest("content").group_by("customer").agg(polars.col("total").sum())
    return dict(totals.collect(engine="streaming").rows())


def _from_columns(log):
    import polars

    frame = polars.scan_arrow_c_stream(log.to_arrow())
    return _totals(polars, frame.filter(~polars.col("deleted")))


def _from_rows(log):
    import polars

    rows = [(m.key, m.event_time, m.content) for m in log.read() if not m.deleted]
    schema = {"key": polars.Binary, "time": polars.Datetime("us", "UTC"), "content": polars.Binary}
    return _totals(polars, polars.LazyFrame(rows, schema=schema, orient="row"))


def _count(log):
    return sum(map(len, log.to_arrow()))


def _measure(pipe, path, work):
    """The time includes the imports of pyarrow and polars."""
    start = time.perf_counter()
    with LogManager(path, read_only=True) as manager:
        result = work(manager.open_log("orders", create=False))
    pipe.send((result, time.perf_counter() - start, peak_megabytes()))


def _contender(work):
    def contender(run):
        if not all(map(importlib.util.find_spec, ["polars", "pyarrow"])):
            raise Unavailable("it needs polars and pyarrow")
        count = run.scaled(2_000_000)
        totals = _orders(path := str(run.shared / f"columns-{count}"), count)
        run.settle()
        with child(_measure, path, work) as pipe:
            result, seconds, peak = pipe.recv()
        if result != (count if work is _count else totals):
            raise ReadBackError("the result is not that of the orders that were written")
        return {RATE: count / seconds, "peak MB": peak}

    return contender


CASE = Case(
    "columns",
    "Totals of 2 million JSON orders in polars",
    {
        "kvlog": _contender(_from_columns),
        BY_ROW: _contender(_from_rows),
        STREAM: _contender(_count),
    },
    [Target(5, (BY_ROW,)), Target(200, (), STREAM, "peak MB", under=True)],
    least_rounds=2,
)
