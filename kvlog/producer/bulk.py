"""`add_many` and transactions."""

import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Generic, Self

from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES, PendingBatch
from kvlog.producer.futures import CountReceipt
from kvlog.producer.sender import Sender
from kvlog.validation import MAX_CONTENT_BYTES
from kvlog_readers.messages import T
from kvlog_store.errors import KvlogError, LogClosedError, MessageTooLargeError
from kvlog_store.format.frames import encode_small

MAX_TRANSACTION_MESSAGES = 4_000_000
_CHUNK_MESSAGES = 4096
_NOT_MANY = (str, bytes, bytearray, memoryview)

Encode = Callable[[Any], bytes]


def check_many(contents: object) -> None:
    if isinstance(contents, _NOT_MANY):
        raise TypeError(f"add_many takes an iterable of contents, not {type(contents).__name__}")


def add_many(
    sender: Sender, contents: Iterable[object], key: bytes | None, encode: Encode
) -> Future[int]:
    check_many(contents)
    sender.check_open()
    batchs: list[PendingBatch] = []
    count = 0
    try:
        for batch, accepted in _accept(sender, contents, key, encode):
            count += accepted
            if not batchs:
                batchs = [batch]
            elif batchs[-1] is not batch:
                batchs = [*(p for p in batchs if p.error or not p.done), batch]
                if error := batchs[0].error:
                    say_accepted(error, count)
                    break
    except BaseException as error:
        say_accepted(error, count)
        if batchs and sender.immediate:
            sender.wait(batchs[-1], None)
        raise
    if not batchs:
        nothing: Future[int] = Future()
        nothing.set_result(0)
        return nothing
    receipt = CountReceipt.of(batchs, count)
    if sender.immediate:
        receipt.result()
    return receipt


def _accept(
    sender: Sender, contents: Iterable[object], key: bytes | None, encode: Encode
) -> Iterator[tuple[PendingBatch, int]]:
    # Any other iterable may be slow, or reuse one buffer, so each item is taken as it comes.
    if sender.codec is not None or type(contents) not in (list, tuple):
        yield from _accept_each(sender, contents, key, encode)
        return
    items: list[Any] = contents  # type: ignore[assignment]
    overhead = MESSAGE_OVERHEAD_BYTES + len(key or b"")
    room = sender.room
    step = _CHUNK_MESSAGES
    for at in range(0, len(items), step):
        chunk = items if len(items) <= step else items[at : at + step]
        data = None
        if small := encode_small(chunk):
            chunk, data = small
            size = len(data)
        elif operator.countOf(map(type, chunk), bytes) == len(chunk):
            size = sum(map(len, chunk))
        else:
            size = room
        if size + overhead * len(chunk) <= room:
            yield sender.accept_many(chunk, key, size, encoded=data), len(chunk)
        else:
            yield from _accept_each(sender, chunk, key, encode)


def _accept_each(
    sender: Sender, contents: Iterable[object], key: bytes | None, encode: Encode
) -> Iterator[tuple[PendingBatch, int]]:
    key_size = len(key or b"")
    for value in contents:
        content = encode(value)
        yield sender.accept(content, key, None, len(content) + key_size)._batch, 1


def say_accepted(error: BaseException, count: int) -> None:
    said = f"add_many had accepted {count} messages"
    if isinstance(error, KvlogError | TypeError) and len(error.args) == 1:
        error.args = (f"{error.args[0]} ({said})",)
    else:
        error.add_note(said)
    vars(error)["accepted"] = count


class Transaction(Generic[T]):
    """Messages that go to one lane together, or not at all. `Log.transaction` returns it."""

    def __init__(self, sender: Callable[[], Sender], key: bytes | None, encode: Encode) -> None:
        self._sender = sender
        self._key = key
        self._encode = encode
        self._contents: list[bytes] | None = None
        self._size = 0

    def add(self, content: T) -> None:
        if self._contents is None:
            raise LogClosedError("a transaction takes messages only inside its `with` block")
        encoded = self._encode(content)
        if self._size + len(encoded) > MAX_CONTENT_BYTES:
            raise MessageTooLargeError(f"a transaction holds at most {MAX_CONTENT_BYTES} bytes")
        if len(self._contents) == MAX_TRANSACTION_MESSAGES:
            raise MessageTooLargeError(
                f"a transaction holds at most {MAX_TRANSACTION_MESSAGES} messages"
            )
        self._contents.append(encoded)
        self._size += len(encoded)

    def __enter__(self) -> Self:
        if self._contents is None:
            self._contents, self._size = [], 0
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        contents, self._contents = self._contents, None
        if contents and kind is None:
            sender = self._sender()
            sender.confirm(sender.accept_many(contents, self._key, self._size, whole=True))
