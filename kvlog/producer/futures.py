"""The futures that `add` and `add_many` return.

Making a `Future` costs more than all the rest of an `add`. A receipt is only a pointer into its
batch, until something reaches for a `Future`'s private state, as `add_done_callback`, `wait` and
`as_completed` do. Then it becomes an ordinary future with a condition of its own; one condition
shared among futures could deadlock two calls of `wait`.
"""

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from kvlog.producer.batch import PendingBatch
from kvlog_readers.messages import Message, single_message
from kvlog_store.errors import KvlogError

_T = TypeVar("_T")


class Receipt(Future[_T]):
    __slots__ = ("_batch", "_index")
    _batch: PendingBatch
    _index: int
    if not TYPE_CHECKING:
        __init__ = object.__init__

    def _value(self) -> _T:
        raise NotImplementedError

    def _failed(self) -> list[PendingBatch]:
        return [self._batch] if self._batch.error else []

    def result(self, timeout: float | None = None) -> _T:
        if error := self.exception(timeout):
            raise error
        return self._value()

    def exception(self, timeout: float | None = None) -> KvlogError | None:
        batch = self._batch
        if not (batch.done or batch.sender.wait(batch, timeout)):
            raise TimeoutError("the message is not confirmed yet")
        failed = self._failed()
        for batch in failed:
            batch.error_seen = True
        return failed[0].error if failed else None

    def done(self) -> bool:
        return self._batch.done

    def running(self) -> bool:
        return not self._batch.done

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def hurry(self) -> None:
        """Send the batch at once, without waiting for it."""
        self._batch.sender.hurry(self._batch)

    def resolve(self, future: Future[_T]) -> None:
        """Give `future` the outcome, once the batch is done."""
        if failed := self._failed():
            future.set_exception(failed[0].error)
        else:
            future.set_result(self._value())

    def _future_state(self, name: str) -> Any:
        batch = self._batch
        with batch.sender.lock:
            if name not in vars(self):
                ordinary: Future[_T] = Future()
                ordinary.set_running_or_notify_cancel()
                if batch.done:
                    self.resolve(ordinary)
                else:
                    batch.followers = batch.followers or []
                    batch.followers.append(self)  # type: ignore[arg-type]
                vars(self).update(vars(ordinary))
        return vars(self)[name]


class _OnFirstUse:
    """Stands for an attribute of `Future`. A `__getattr__` would slow down all the others."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, receipt: Receipt[Any] | None, owner: type) -> Any:
        return self if receipt is None else receipt._future_state(self._name)


for _name in vars(Future()):
    setattr(Receipt, _name, _OnFirstUse(_name))


class MessageReceipt(Receipt[Message[Any]]):
    __slots__ = ()

    def _value(self) -> Message[Any]:
        batch, index = self._batch, self._index
        sender = batch.sender
        assert isinstance(batch.ids, int)
        partition, bucket = divmod(batch.lane_of(index), sender.buckets)
        return single_message(
            batch.contents[index],
            batch.key_of(index),
            batch.headers.get(index) if batch.headers else None,
            sender.id,
            batch.ids + index,
            batch.timestamp_us,
            partition,
            bucket,
            sender.codec,
        )


class StoredReceipt(Receipt[Message[Any]]):
    """For a message that was stored without a batch. `_batch` is just one that is done."""

    __slots__ = ("_message",)
    _message: Message[Any]

    def _value(self) -> Message[Any]:
        return self._message


class CountReceipt(Receipt[int]):
    """For messages in several batchs. `_batch` is the last of them, and `_index` their count."""

    __slots__ = ("_batchs",)
    _batchs: list[PendingBatch]

    @classmethod
    def of(cls, batchs: list[PendingBatch], count: int) -> "CountReceipt":
        receipt = cls()
        receipt._batchs, receipt._batch, receipt._index = batchs, batchs[-1], count
        return receipt

    def _value(self) -> int:
        return self._index

    def _failed(self) -> list[PendingBatch]:
        return [batch for batch in self._batchs if batch.error]
