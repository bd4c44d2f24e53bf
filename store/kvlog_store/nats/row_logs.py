"""A marker's row logs on NATS: pieces in the markers' stream, each under its offset in its log.

No two claims share a generation, so an owner that has been deposed overwrites nothing. It also
removes only generations before its own.
"""

import contextlib
import functools

from kvlog_store.errors import KvlogError
from kvlog_store.nats.layout import LogLayout
from kvlog_store.nats.reserve import Reserve
from kvlog_store.nats.retry import RetryBudget
from kvlog_store.nats.streams import Streams
from kvlog_store.records import RowLog

_PIECE_BYTES = 256 * 1024


class RowLogs:
    def __init__(self, streams: Streams, reserve: Reserve, layout: LogLayout, marker: str) -> None:
        self._streams = streams
        self._reserve = reserve
        self._stream = layout.marker_stream
        self._first_pieces = layout.subject("progress", "*", 0)
        self._prefix = layout.row_logs(marker)

    def _subject(self, lane: int, log: RowLog, at: int) -> str:
        return f"{self._prefix}{lane}-{log.generation}.{at}"

    async def read(self, lane: int, log: RowLog, budget: RetryBudget) -> bytes:
        data, last = bytearray(), functools.partial(self._streams.last, self._stream)
        while len(data) < log.size:
            subject = self._subject(lane, log, len(data))
            piece = await budget.retry(functools.partial(last, subject, budget))
            if not (piece and piece.data):
                break
            data += piece.data
            budget.progressed()
        return bytes(data[: log.size])

    async def append(self, lane: int, log: RowLog, data: bytes, budget: RetryBudget) -> None:
        """A piece that is refused is there already, from a try whose answer was lost."""
        step = min(_PIECE_BYTES, self._streams.connection.max_payload // 2)
        publish = self._reserve.publish_record
        for at in range(0, len(data), step):
            subject = self._subject(lane, log, log.size - len(data) + at)
            await budget.retry(functools.partial(publish, subject, data[at : at + step], 0, budget))
            budget.progressed()

    async def remove(
        self, lane: int | None, before: float, budget: RetryBudget, keep: RowLog | None = None
    ) -> None:
        """The generations before that one, of one lane or of all. The next call makes up for it."""
        prefix = self._prefix if lane is None else f"{self._prefix}{lane}-"
        with contextlib.suppress(KvlogError):
            await budget.retry(lambda: self._remove(prefix, before, keep, budget))

    async def _remove(
        self, prefix: str, before: float, keep: RowLog | None, budget: RetryBudget
    ) -> None:
        for first in await self._streams.subjects(self._stream, self._first_pieces, budget):
            stem = first.removesuffix(".0")
            generation = int(stem.rpartition("-")[2]) if stem.startswith(prefix) else before
            if generation < before and not (keep and keep.generation == generation):
                await self._streams.purge_subject(self._stream, f"{stem}.*", None, budget)
