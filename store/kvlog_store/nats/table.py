"""JSON records in a stream that keeps the last message of each subject. A record is replaced, not
removed: the server's compare-and-set can let any writer win on a subject that has become empty.

A leader that is new or deposed may answer with an older record than this process has seen. Such an
answer is believed only after `Streams.catch_up`; the stream has then been restored.
"""

from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

import attrs
import msgspec

from kvlog_store.errors import ConfigError, CorruptionError
from kvlog_store.nats.answers import Stored
from kvlog_store.nats.layout import RECORD_VERSION, check_format
from kvlog_store.nats.reserve import Reserve
from kvlog_store.nats.retry import RetryBudget, Unavailable
from kvlog_store.nats.streams import Streams

_HEADER_ROOM_BYTES = 256


class Versioned(msgspec.Struct, frozen=True, kw_only=True):
    newest: ClassVar[int] = RECORD_VERSION
    format: int

    @classmethod
    def check_readable(cls, data: bytes, where: str) -> None:
        check_format(msgspec.json.decode(data, type=Versioned).format, where, cls.newest)


V = TypeVar("V", bound=Versioned)


@attrs.frozen
class Row(Generic[V]):
    seq: int
    value: V
    time_us: int = 0
    """When the server stored it. Known only for a row that was read."""


class Table(Generic[V]):
    def __init__(self, streams: Streams, reserve: Reserve, stream: str, kind: type[V]) -> None:
        self._streams = streams
        self._reserve = reserve
        self._stream = stream
        self._kind = kind
        self._newest_seen: dict[str, int] = {}

    async def read_once(self, subject: str, budget: RetryBudget) -> Row[V] | None:
        floor = self._newest_seen.get(subject, 0)
        stored = await self._streams.last(self._stream, subject, budget)
        if (stored.seq if stored else 0) < floor:
            await self._streams.catch_up(self._stream, budget)
            self._newest_seen.pop(subject, None)
            stored = await self._streams.last(self._stream, subject, budget)
        return None if stored is None else self._decode(stored)

    async def read(self, subject: str, budget: RetryBudget) -> Row[V] | None:
        return await budget.retry(lambda: self.read_once(subject, budget))

    async def scan(self, subjects: str, budget: RetryBudget) -> list[V]:
        """`subjects` covers the table."""

        async def listed() -> set[str]:
            return set(await self._streams.subjects(self._stream, subjects, budget))

        seen = set(self._newest_seen)
        if not seen <= (found := await budget.retry(listed)):
            await self._streams.catch_up(self._stream, budget)
            self._newest_seen.clear()
            found = await budget.retry(listed)
        values = []
        for subject in found:
            if (row := await self.read(subject, budget)) is not None:
                values.append(row.value)
            budget.progressed()
        return values

    async def update(
        self,
        subject: str,
        change: Callable[[Row[V] | None], V | None],
        budget: RetryBudget,
        known: Row[V] | None = None,
    ) -> Row[V] | None:
        """Store what `change` makes of the row, unless that is None, and return the row.

        After a write of unknown outcome `change` may meet its own result. `known` saves a read.
        """
        row = known or await self.read(subject, budget)
        while (value := change(row)) is not None:
            payload = msgspec.json.encode(value)
            if len(payload) + _HEADER_ROOM_BYTES > self._streams.connection.max_payload:
                raise ConfigError(f"a record of {len(payload)} bytes is past NATS's max_payload")
            after = row.seq if row else 0
            fault = Unavailable(f"other writers keep changing stream {self._stream}")
            try:
                if seq := await self._reserve.publish_record(subject, payload, after, budget):
                    self._saw(subject, seq)
                    return Row(seq, value)
            except Unavailable as error:
                fault = error
            await budget.pause(fault)
            row = await self.read(subject, budget)
        return row

    def _saw(self, subject: str, seq: int) -> None:
        self._newest_seen[subject] = max(seq, self._newest_seen.get(subject, 0))

    def _decode(self, stored: Stored) -> Row[V]:
        where = f"stream {self._stream}, message {stored.seq}"
        try:
            self._kind.check_readable(stored.data, where)
            value = msgspec.json.decode(stored.data, type=self._kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise CorruptionError(f"not a kvlog record: {error}", where) from error
        self._saw(stored.subject, stored.seq)
        return Row(stored.seq, value, stored.time_us)
