"""The options of a subscription."""

from typing import Literal

import attrs

from kvlog_readers.validation import Duration, check_choice, check_count, check_duration
from kvlog_store.errors import ConfigError

Order = Literal["lane", "key", "none"]
Pauses = tuple[Duration, Duration]
DEFAULT_BACKOFF = (0.02, 5.0)


@attrs.frozen
class ReaderOptions:
    concurrency: int
    max_attempts: int | None
    order: Order
    backoff: tuple[float, float]

    @classmethod
    def checked(
        cls, concurrency: int, max_attempts: int | None, order: Order, backoff: Pauses
    ) -> "ReaderOptions":
        check_count(concurrency, "concurrency", most=2**31)
        if max_attempts is not None:
            check_count(max_attempts, "max_attempts", most=2**31)
        order = check_choice(Order, order, "order")
        if not isinstance(backoff, tuple | list) or len(backoff) != 2:
            raise TypeError("backoff is a pair of the first and the longest pause, such as (1, 60)")
        first = check_duration(backoff[0], "backoff's first pause")
        longest = check_duration(backoff[1], "backoff's longest pause", least=first)
        if longest and not first:
            raise ConfigError("backoff's first pause must be above 0, or doubling leaves it at 0")
        return cls(concurrency, max_attempts, order, (first, longest))

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in attrs.asdict(self).items())
