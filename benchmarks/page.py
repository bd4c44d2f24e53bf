"""The parts of the docs that are made from results, with no targets."""

import re
import textwrap
from statistics import median

from benchmarks.report import TIMES, number, spread, table
from benchmarks.results import Comparison, Result, is_rate

PAGES = README, PERFORMANCE, BENCHMARKS = (
    "README.md",
    "docs/performance.md",
    "docs/internals/benchmarks.md",
)
CHART = "performance.svg"
BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"

_LARGE = (
    "kvlog checksums a message and splits it into pages, and lmdb copies it once and checks "
    "nothing. Keep large files elsewhere, and log their names."
)
_SINGLES = (
    "Each add is a commit of its own, with a lock and a checksum. For bulk work, set a "
    "`send_delay` or use `add_many`."
)
_CONDITIONS = "Each add first looks for its key in the index."
ADVICE = {
    "service": (
        "With ten processes on two cores, the interpreter's time is the limit, and not the fsync "
        "that kvlog shares. Threads in one process share whole commits, and are far faster."
    ),
    "default": _SINGLES,
    "immediate": _SINGLES,
    "scan-keys": "Each message becomes a `Message`. `Batch.contents` is faster, if it is enough.",
    "callback": "kvlog calls a function and saves a marker, and lmdb only scans.",
    "queue": "Each call takes a lock, and queuelib takes none. Use the `_many` calls.",
    "64k": _LARGE,
    "16m": _LARGE,
    "lookup": "Each event costs the reading and checking of the whole frame that holds it.",
    **dict.fromkeys(["conditional-200k", "conditional-2m"], _CONDITIONS),
    **dict.fromkeys(["idempotent-200k", "idempotent-2m"], _CONDITIONS),
}
"""By case. Of the losses that share a case or a piece of advice, only the worst is listed."""

HEADLINES = {
    ("service", "messages/s"): "A service of 8 producers and 2 workers, durable",
    ("service-paced", "confirmation p50 ms"): "Its median time to confirm, at 1,000 a second",
    ("service-paced", "confirmation p99 ms"): "Its 99th percentile to confirm",
    ("service-paced", "delivery p50 ms"): "Its median time to deliver",
    ("service-paced", "delivery p99 ms"): "Its 99th percentile to deliver",
    ("service-forked", "messages/s"): "The service, forked from one process",
    ("jobs-durable", "messages/s"): "Jobs from enqueueing to done, durable",
    ("durable", "messages/s"): "One at a time, durable",
    ("immediate", "messages/s"): "One at a time, no sync",
    ("batch-durable", "messages/s"): "Batches of 1,000, durable",
    ("batch", "messages/s"): "Batches of 1,000, no sync",
    ("scan", "messages/s"): "Reading in batches",
    ("callback", "messages/s"): "A callback for each message",
    ("64k", "read/s"): "Reading messages of 64 KiB",
    ("lookup", "lookup ms"): "Finding one key's 32 messages",
}
"""The performance page's rows, by case and measure. Of several variants, the last is shown."""

README_HEADLINES = [
    ("service", "messages/s"),
    ("service-paced", "confirmation p50 ms"),
    ("service-paced", "confirmation p99 ms"),
    ("jobs-durable", "messages/s"),
    ("durable", "messages/s"),
    ("immediate", "messages/s"),
    ("batch-durable", "messages/s"),
    ("scan", "messages/s"),
    ("64k", "read/s"),
    ("lookup", "lookup ms"),
]

# A figure is named as {case | measure | contender}. Without the last, the contender is kvlog.
OWN_FIGURES = [
    "**Latency.** At 1,000 messages a second, a callback in another process starts after "
    "{delivery|p50 ms|kvlog, default options} ms with the default options, and within "
    "{delivery|p99 ms|kvlog, default options} ms for 99 messages in 100. With `send_delay=0` and "
    "no sync those are {delivery|p50 ms|kvlog, immediate, no sync} and "
    "{delivery|p99 ms|kvlog, immediate, no sync} ms, and the first message after a quiet second "
    "takes {first|median ms|kvlog, immediate, no sync} ms.",
    "**Lanes and threads.** Durable commits of 500 keyed messages run at "
    "{lanes|messages/s|kvlog, 1 lane} messages a second in one lane, and at "
    "{lanes|messages/s|kvlog, 64 lanes} over 64 lanes. 32 threads that each wait for one durable "
    "message at a time confirm {threads|messages/s|kvlog, 32 threads} a second.",
    "**Jobs.** In one lane, jobs of 200 ms run at {jobs|messages/s} a second on 50 threads, where "
    "250 is ideal, and at {jobs-asyncio|messages/s} with 1,000 at once in asyncio, where 5,000 is. "
    "Behind one stuck job, a process takes {jobs-stuck|peak MB|kvlog, 20,000 of 1 kB} MB with "
    "20,000 messages of 1 kB waiting, and {jobs-stuck|peak MB|kvlog, 400,000 of 1 kB} MB with "
    "400,000.",
    "**Workers.** An empty job takes {jobs-lanes|CPU µs|kvlog, 1 lane} µs of CPU time in one lane, "
    "and {jobs-lanes|CPU µs|kvlog, 512 lanes} µs over 512 lanes. A subscription over 24 lanes of "
    "8 MiB messages takes {large-lanes|peak MB} MB.",
    "**Scheduled messages.** With 1,000,000 waiting, a worker takes {jobs-waiting|peak MB} MB and "
    "restarts in {jobs-waiting|restart ms} ms. Other jobs run at {jobs-waiting|messages/s} a "
    "second, and at {jobs-waiting|messages/s|kvlog, none waiting} with none waiting.",
    "**Following keys.** 500 consumers that each follow one key, and together get 200 of a log's "
    "10,000 messages a second, use {follow|% of a core}% of a core. With the same deliveries, they "
    "use {follow|% of a core|kvlog, a tenth of the traffic}% at a tenth of the traffic, and 50 "
    "consumers use {follow|% of a core|kvlog, a tenth of the consumers}%.",
    "**Waits.** Beside a busy thread an `add` takes {busy|mean ms} ms on average, and one of "
    "another process {busy|other process's mean ms} ms. The longest of 400,000 adds to 16 lanes "
    "takes {checkpoints|longest ms} ms.",
    "**NATS.** `add` in a loop runs at {nats|written/s|kvlog, default options} a second with the "
    "default options, and at {nats|written/s} with `send_delay=0.005`. Buffered, keyed adds run at "
    "{nats-lanes|messages/s|kvlog, 1 lane} a second in one lane, and at "
    "{nats-lanes|messages/s|kvlog, 16 lanes} over 16 lanes.",
    "**Standbys.** At 5,000 messages a second, a follower is at most "
    "{standby|longest lag ms|kvlog, to a folder} ms behind in a folder, and "
    "{standby|longest lag ms|kvlog, to NATS} ms on NATS. `add` in a loop runs at "
    "{standby-default|messages/s|kvlog, no follower} a second alone, and at "
    "{standby-default|messages/s|kvlog, to a folder} and "
    "{standby-default|messages/s|kvlog, to NATS} beside those two. Idle, they use "
    "{standby-idle|% of a core|kvlog, to a folder}% and {standby-idle|% of a core|kvlog, to NATS}% "
    "of a core. A follower catches up at {standby-size|messages/s|kvlog, 3 million} messages a "
    "second, in {standby-size|peak MB|kvlog, 3 million} MB.",
    "**Idle cost.** An idle subscription of 64 lanes uses {idle|% of a core}% of a core, 200 "
    "waiting consumers use {idle-consumers|% of a core}%, and 1,000 open logs use "
    "{idle-logs|% of a core}%. `import kvlog` takes {import|ms} ms.",
    "**Lookup.** In 10 million messages, opening the log and reading from an offset takes "
    "{seek|offset ms} ms. One key's 32 events among 2 million in 16 lanes take "
    "{lookup|lookup ms|kvlog, 2 million, 16 lanes} ms. With 2 million keys, the index is built at "
    "{upkeep-2m|messages/s|kvlog, index} messages a second in {upkeep-2m|peak MB|kvlog, index} MB, "
    "and compaction runs at {upkeep-2m|messages/s|kvlog, compact} in "
    "{upkeep-2m|peak MB|kvlog, compact} MB.",
    "**Size and compression.** A batched message takes {disk|extra bytes} bytes beyond its "
    "content. zstd takes JSON lines from {zstd|bytes each} to {zstd|bytes each|kvlog, zstd} bytes. "
    "Their writing goes from {zstd|written/s} to {zstd|written/s|kvlog, zstd} a second, and their "
    "reading from {zstd|read/s} to {zstd|read/s|kvlog, zstd}.",
    "**Columns.** polars adds up 2 million JSON orders at {columns|messages/s} a second in "
    "{columns|peak MB} MB from `to_arrow`, and at {columns|messages/s|kvlog, row by row} in "
    "{columns|peak MB|kvlog, row by row} MB from `read`. The stream alone takes "
    "{columns|peak MB|kvlog, stream alone} MB.",
    "**Growth.** From 1 to 10 million messages, writing one goes from "
    "{many-messages|write ns|kvlog, 1 million} to {many-messages|write ns|kvlog, 10 million} ns, "
    "reading one from {many-messages|read ns|kvlog, 1 million} to "
    "{many-messages|read ns|kvlog, 10 million} ns, and the peak of memory from "
    "{many-messages|peak MB|kvlog, 1 million} to {many-messages|peak MB|kvlog, 10 million} MB. "
    "A log of 3,000 files opens in {many-files|open ms|kvlog, 3,000 files} ms.",
]
_FIGURE = re.compile(r"\{([^|}]+)\|([^|}]+)(?:\|([^}]+))?\}")


def parts(results: list[Result], machine: str, notes: list[str]) -> dict[str, str]:
    """For each of `PAGES`."""
    comparisons = [each for result in results for each in result.comparisons()]
    paragraphs = {
        README: [_headlines(comparisons, README_HEADLINES)],
        PERFORMANCE: [
            "## Against its rivals",
            _wrapped(machine),
            _headlines(comparisons, list(HEADLINES)),
            f"![How many times as fast kvlog is as the fastest rival, in each case]({CHART})",
            "## Where kvlog loses",
            "These are the worst losses of each kind. The chart has all the others.",
            _losses(comparisons),
        ],
        BENCHMARKS: [
            "## Against every rival",
            _wrapped(machine),
            *notes,
            _rivals(comparisons),
            "## Figures that have no rival",
            _own_figures(results),
        ],
    }
    return {name: "\n\n".join(each) for name, each in paragraphs.items()}


def replace_part(page: str, part: str) -> str:
    before, begin, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"the page needs {BEGIN} and then {END}")
    return f"{before}{BEGIN}\n\n{part}\n\n{END}{after}"


def _wrapped(text: str, indent: str = "") -> str:
    """A number stays on the line of the word before it, where it cannot start a Markdown list."""
    text = re.sub(r" (?=\d|[kM]\b)", "\0", text)
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, 100, subsequent_indent=indent, **options).replace("\0", " ")


def _figures(each: Comparison) -> list[str]:
    """kvlog's, and then the rivals' with their names."""
    unit = "/s" if is_rate(each.measure) else f" {each.measure.split()[-1]}"
    rivals = (f"{name} {number(value)}{unit}" for name, value in each.rivals.items())
    return [number(each.figure) + unit, *rivals]


def _headlines(comparisons: list[Comparison], keys: list[tuple[str, str]]) -> str:
    found = {(each.case, each.measure): each for each in comparisons}
    rows = [
        [HEADLINES[key], *_figures(found[key])[:2], number(found[key].speedup) + TIMES]
        for key in keys
        if key in found
    ]
    return table(["Work", "kvlog", "Fastest rival", "kvlog's speed"], rows)


def _rivals(comparisons: list[Comparison]) -> str:
    rows = []
    for each in comparisons:
        ours, best, *others = _figures(each)
        ratio = f"{number(each.speedup)}{TIMES}{spread(each.rounds)}"
        rows.append([each.label, ours, best, ratio, ", ".join(others)])
    return table(["Work", "kvlog", "Fastest rival", "kvlog's speed", "Other rivals"], rows)


def _losses(comparisons: list[Comparison]) -> str:
    """The worst first."""
    items = {}
    for each in sorted(comparisons, key=lambda each: each.speedup):
        if each.speedup < 1:
            text = f"- {each.label}: {each.best} is {number(1 / each.speedup)}{TIMES} as fast"
            text += ", though kvlog won a round." if max(each.rounds) > 1 else "."
            advice = ADVICE.get(each.case, "")
            items.setdefault(advice or each.case, _wrapped(f"{text} {advice}", "  "))
    return "\n".join(items.values()) or "In this run, no rival was faster at any of this work."


def _own_figures(results: list[Result]) -> str:
    """An item goes if one of its cases was left out."""
    samples = {result.name: result.samples for result in results}

    def figure(name: re.Match[str]) -> str:
        value = median(samples[name[1]][name[2]][name[3] or "kvlog"])
        return f"{value:,.0f}" if "MB" in name[2] and value >= 1000 else number(value)

    return "\n".join(
        _wrapped(f"- {_FIGURE.sub(figure, text)}", "  ")
        for text in OWN_FIGURES
        if all(name[1] in samples for name in _FIGURE.finditer(text))
    )
