"""The futures that `add` and `add_many` return.

Making a `Future` costs more than all the rest of an `add`. A receipt is only a pointer into its
parcel, until something reaches for a `Future`'s private state, as `add_done_callback`, `wait` and
`as_completed` do. Then it becomes an ordinary future with a condition of its own; one condition
shared among futures could deadlock two calls of `wait`.
"""

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from kvlog.producer.batch import Parcel
from kvlog_readers.messages import Message, single_message
from kvlog_store.errors import KvlogError

_T = TypeVar("_T")


class Receipt(Future[_T]):
    __slots__ = ("_index", "_parcel")
    _parcel: Parcel
    _index: int
    if not TYPE_CHECKING:
        __init__ = object.__init__

    def _value(self) -> _T:
        raise NotImplementedError

    def _failed(self) -> list[Parcel]:
        return [self._parcel] if self._parcel.error else []

    def result(self, timeout: float | None = None) -> _T:
        if error := self.exception(timeout):
            raise error
        return self._value()

    def exception(self, timeout: float | None = None) -> KvlogError | None:
        parcel = self._parcel
        if not (parcel.done or parcel.sender.wait(parcel, timeout)):
            raise TimeoutError("the message is not confirmed yet")
        failed = self._failed()
        for parcel in failed:
            parcel.error_seen = True
        return failed[0].error if failed else None

    def done(self) -> bool:
        return self._parcel.done

    def running(self) -> bool:
        return not self._parcel.done

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def hurry(self) -> None:
        """Send the parcel at once, without waiting for it."""
        self._parcel.sender.hurry(self._parcel)

    def resolve(self, future: Future[_T]) -> None:
        """Give `future` the outcome, once the parcel is done."""
        if failed := self._failed():
            future.set_exception(failed[0].error)
        else:
            future.set_result(self._value())

    def _future_state(self, name: str) -> Any:
        parcel = self._parcel
        with parcel.sender.lock:
            if name not in vars(self):
                ordinary: Future[_T] = Future()
                ordinary.set_running_or_notify_cancel()
                if parcel.done:
                    self.resolve(ordinary)
                else:
                    parcel.followers = parcel.followers or []
                    parcel.followers.append(self)  # type: ignore[arg-type]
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
        parcel, index = self._parcel, self._index
        sender = parcel.sender
        assert isinstance(parcel.ids, int)
        partition, bucket = divmod(parcel.lane_of(index), sender.buckets)
        return single_message(
            parcel.contents[index],
            parcel.key_of(index),
            parcel.headers.get(index) if parcel.headers else None,
            sender.id,
            parcel.ids + index,
            parcel.timestamp_us,
            partition,
            bucket,
            sender.codec,
        )


class StoredReceipt(Receipt[Message[Any]]):
    """For a message that was stored without a parcel. `_parcel` is just one that is done."""

    __slots__ = ("_message",)
    _message: Message[Any]

    def _value(self) -> Message[Any]:
        return self._message


class CountReceipt(Receipt[int]):
    """For messages in several parcels. `_parcel` is the last of them, and `_index` their count."""

    __slots__ = ("_parcels",)
    _parcels: list[Parcel]

    @classmethod
    def of(cls, parcels: list[Parcel], count: int) -> "CountReceipt":
        receipt = cls()
        receipt._parcels, receipt._parcel, receipt._index = parcels, parcels[-1], count
        return receipt

    def _value(self) -> int:
        return self._index

    def _failed(self) -> list[Parcel]:
        return [parcel for parcel in self._parcels if parcel.error]
