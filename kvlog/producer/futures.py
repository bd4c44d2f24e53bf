"""The futures that `add` and `add_many` return.

Making a `Future` costs more than all the rest of an `add`. These are only pointers into their
batch, until something reaches for a `Future`'s private state, as `add_done_callback`, `wait` and
`as_completed` do. Then one becomes an ordinary future with a condition of its own; one condition
shared among futures could deadlock two calls of `wait`.
"""

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from kvlog.producer.batch import BatchPointer, PendingBatch, Request, thread_of
from kvlog.producer.encoding import make_body
from kvlog_readers.messages import Message, Origin
from kvlog_store import process
from kvlog_store.errors import KvlogError
from kvlog_store.format.frames import Body

_T = TypeVar("_T")


class BatchFuture(BatchPointer, Future[_T]):
    __slots__ = ()
    if not TYPE_CHECKING:
        __init__ = object.__init__

    def value(self) -> _T:
        raise NotImplementedError

    def error(self) -> KvlogError | None:
        """As far as it is known. Unlike `exception`, this does not count as having seen it."""
        raise NotImplementedError

    def mark_seen(self) -> None:
        raise NotImplementedError

    def result(self, timeout: float | None = None) -> _T:
        if error := self.exception(timeout):
            raise error
        return self.value()

    def exception(self, timeout: float | None = None) -> KvlogError | None:
        batch = self.batch
        if not (batch.done or batch.sender.wait(batch, timeout)):
            raise TimeoutError("the message is not confirmed yet")
        if not (batch.error or batch.refused):
            return None
        if error := self.error():
            self.mark_seen()
        return error

    def done(self) -> bool:
        if not (self.batch.done or process.unforked[0]):
            process.check_fork()
        return self.batch.done

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def hurry(self) -> None:
        """Send the batch at once, without waiting for it."""
        self.batch.sender.hurry(self.batch)

    def resolve(self, future: Future[_T]) -> None:
        """Give `future` the outcome, once the batch is done."""
        if error := self.error():
            future.set_exception(error)
        else:
            future.set_result(self.value())

    def future_state(self, name: str) -> Any:
        process.check_fork()
        batch = self.batch
        with batch.sender.lock:
            if name not in vars(self):
                ordinary: Future[_T] = Future()
                ordinary.set_running_or_notify_cancel()
                if batch.done:
                    self.resolve(ordinary)
                else:
                    batch.followers = batch.followers or []
                    batch.followers.append(self)
                vars(self).update(vars(ordinary))
        return vars(self)[name]


class _OnFirstUse:
    """Stands for an attribute of `Future`. A `__getattr__` would slow down all the others."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, future: BatchFuture[Any] | None, owner: type) -> Any:
        return self if future is None else future.future_state(self._name)


for _name in vars(Future()):
    setattr(BatchFuture, _name, _OnFirstUse(_name))


class MessageFuture(BatchFuture[Message[Any]]):
    __slots__ = ()

    def value(self) -> Message[Any]:
        batch, index = self.batch, self.index
        if batch.refused and (first := batch.refused.get(index)) is not None:
            if not isinstance(first, int):
                return first  # type: ignore[return-value]
            index = first
        lane, offset = batch.place_of(index)  # type: ignore[misc]
        if batch.details:
            body = make_body(batch, range(index, index + 1), batch.sender.id, True)
        else:
            body = Body(batch.sender.id, batch.first_id + index, [], batch.key_of(index))
        origin = Origin(body, batch.timestamp_us, offset, batch.sender.context(lane))
        return Message(batch.contents[index], origin, offset)

    def error(self) -> KvlogError | None:
        return self.batch.error_of(self.index)

    def mark_seen(self) -> None:
        batch, index = self.batch, self.index
        if batch.refused and index in batch.refused:
            batch.sender.mark_conflict_seen(batch.first_id + index)
        else:
            batch.sender.mark_seen(batch, thread_of(batch.caller_of(index)))


class DirectFuture(MessageFuture):
    """That of a message which took the short way."""

    __slots__ = ()

    def result(self, timeout: float | None = None) -> Message[Any]:
        batch = self.batch
        if timeout is None and (batch.done or batch.sender.wait(batch, None)) and not batch.error:
            return self.message  # type: ignore[return-value]
        return super().result(timeout)

    def value(self) -> Message[Any]:
        return self.message  # type: ignore[return-value]


class RequestFuture(BatchFuture[int]):
    """`batch` holds the request's last message, and `index` is how many it has."""

    __slots__ = ("request",)
    request: Request

    @classmethod
    def of(cls, request: Request, last: PendingBatch, count: int) -> "RequestFuture":
        future = cls()
        future.request, future.batch, future.index = request, last, count
        return future

    def value(self) -> int:
        return self.index

    def error(self) -> KvlogError | None:
        return self.request.error

    def mark_seen(self) -> None:
        self.batch.sender.mark_seen(self.request.failed_in, self.request.thread)
