"""Calls that add many messages: `add_many`, transactions, relays and redrives."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Generic, NamedTuple, Self

import msgspec

from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES, Request
from kvlog.producer.failures import say_accepted
from kvlog.producer.futures import MessageFuture, RequestFuture
from kvlog.producer.sender import Sender
from kvlog.validation import (
    MAX_CONTENT_BYTES,
    NO_DETAILS,
    DeliveryTime,
    Details,
    Headers,
    check_details,
    encode_content,
)
from kvlog_readers.messages import T
from kvlog_readers.validation import Time
from kvlog_store.errors import KvlogError, LogClosedError, MessageTooLargeError
from kvlog_store.format.frames import encode_small

MAX_TRANSACTION_MESSAGES = 4_000_000
_CHUNK_MESSAGES = 4096
_NOT_MANY = (str, bytes, bytearray, memoryview)


def check_many(contents: object) -> None:
    if isinstance(contents, _NOT_MANY):
        raise TypeError(f"add_many takes an iterable of contents, not {type(contents).__name__}")


def add_many(
    sender: Sender, contents: Iterable[object], key: bytes | None, details: Details | None
) -> Future[int]:
    check_many(contents)
    sender.check_open()
    request = Request(sender.caller())
    try:
        # Any other iterable may be slow, or reuse one buffer, so each item is taken as it comes.
        if sender.codec is None and (type(contents) is list or type(contents) is tuple):
            _accept_chunks(sender, contents, key, details, request)
        else:
            _accept_each(sender, contents, key, details, request)
    except BaseException as error:
        if request.last:
            with contextlib.suppress(KvlogError):  # it has a cause of its own to tell
                _future_of(sender, request)
        say_accepted(error, request.stored if request.error else request.accepted)
        raise
    return _future_of(sender, request)


def _future_of(sender: Sender, request: Request) -> Future[int]:
    if request.last is None:
        nothing: Future[int] = Future()
        nothing.set_result(0)
        return nothing
    future = RequestFuture.of(request, request.last, request.accepted)
    request.last = None  # or the two would keep each other, with the messages, until a collection
    sender.conclude(future)
    return future


def _accept_each(
    sender: Sender,
    values: Iterable[object],
    key: bytes | None,
    details: Details | None,
    request: Request,
) -> None:
    extra, codec = len(key or b"") + (details.size if details else 0), sender.codec
    for value in values:
        content = encode_content(value, codec)
        request.last = sender.accept(content, key, details, len(content) + extra, request).batch
        request.accepted += 1
        if request.error:
            return


def _accept_chunks(
    sender: Sender,
    items: Sequence[Any],
    key: bytes | None,
    details: Details | None,
    request: Request,
) -> None:
    details_size = details.size if details else 0
    overhead, room = MESSAGE_OVERHEAD_BYTES + len(key or b"") + details_size, sender.room
    for at in range(0, len(items), _CHUNK_MESSAGES):
        chunk: Any = items if len(items) <= _CHUNK_MESSAGES else items[at : at + _CHUNK_MESSAGES]
        count, data = len(chunk), None
        if small := encode_small(chunk):
            chunk, data = small
            size = len(data)
        elif operator.countOf(map(type, chunk), bytes) == count:
            size = sum(map(len, chunk))
        else:
            size = room
        if size + overhead * count > room:
            _accept_each(sender, chunk, key, details, request)
        else:
            shared = dict.fromkeys(range(count), details) if details else None
            size += details_size * count
            request.last = sender.accept_many(chunk, key, shared, size, request, data)
            request.accepted += count
        if request.error:
            return


class Prepared(NamedTuple):
    """A message that needs no encoding or checking, as relays and redrives have them."""

    content: bytes
    key: bytes | None
    details: Details


def store_prepared(sender: Sender, messages: Iterable[Prepared]) -> list[MessageFuture]:
    """Return once all are confirmed. After an error, a leading part may be stored in each lane."""
    request, futures = Request(sender.caller(), counts=False), []
    for content, key, details in messages:
        sender.checked(details)
        size = len(content) + len(key or b"") + details.size
        futures.append(sender.accept(content, key, details, size, request))
        if request.error:
            break
    if futures:
        RequestFuture.of(request, futures[-1].batch, 0).result()
    return futures


class PendingTransaction:
    """What a transaction has gathered."""

    def __init__(self, key: bytes | None, whole: Details | None) -> None:
        """`whole` has its partition and conditions. Its last message carries those."""
        self._key = key
        self._whole = whole
        self.contents: list[bytes] = []
        self.size = 0
        self._details: dict[int, Details] = {}

    def add(self, content: bytes, details: Details | None) -> None:
        size = self.size + len(content) + (details.size if details else 0)
        if size > MAX_CONTENT_BYTES:
            raise MessageTooLargeError(f"a transaction holds at most {MAX_CONTENT_BYTES} bytes")
        if len(self.contents) == MAX_TRANSACTION_MESSAGES:
            raise MessageTooLargeError(
                f"a transaction holds at most {MAX_TRANSACTION_MESSAGES} messages"
            )
        if details:
            self._details[len(self.contents)] = details
        self.contents.append(content)
        self.size = size

    def accept(self, sender: Sender) -> MessageFuture:
        """The future is that of its last message."""
        last = len(self.contents) - 1
        if whole := self._whole:
            self._details[last] = msgspec.structs.replace(
                self._details.get(last, NO_DETAILS),
                partition=whole.partition,
                expected_offset=whole.expected_offset,
                idempotency_key=whole.idempotency_key,
                awaited=True,
            )
        for details in self._details.values():
            sender.checked(details)
        request = Request(sender.caller(), atomic=True, counts=False)
        batch = sender.accept_many(self.contents, self._key, self._details, self.size, request)
        future = MessageFuture()
        future.batch, future.index = batch, request.first + last
        return future


class TransactionBase(Generic[T]):
    def __init__(self, codec: Any, key: bytes | None, whole: Details | None) -> None:
        self.last_offset: int | None = None
        """Once it is confirmed, the offset of its last message: the next `expected_offset`."""
        self._codec = codec
        self._place = key, whole
        self._pending: PendingTransaction | None = None

    def add(
        self,
        content: T,
        *,
        headers: Headers | None = None,
        event_time: Time | None = None,
        deliver_at: DeliveryTime | None = None,
    ) -> None:
        """Keep a message until the block ends. This never waits."""
        if self._pending is None:
            raise LogClosedError("a transaction takes messages only inside its `with` block")
        details = check_details(headers, event_time, None, deliver_at)
        self._pending.add(encode_content(content, self._codec), details)

    def _begin(self) -> Self:
        self._pending = self._pending or PendingTransaction(*self._place)
        return self

    def _end(self, error: BaseException | None) -> PendingTransaction | None:
        """What there is to store."""
        pending, self._pending = self._pending, None
        return pending if pending and pending.contents and error is None else None


class Transaction(TransactionBase[T]):
    """Messages that go to one lane together, or not at all. `Log.transaction` returns it."""

    def __init__(
        self, sender: Callable[[], Sender], codec: Any, key: bytes | None, whole: Details | None
    ) -> None:
        super().__init__(codec, key, whole)
        self._sender = sender

    def __enter__(self) -> Self:
        return self._begin()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if pending := self._end(error):
            self.last_offset = pending.accept(self._sender()).result().offset
