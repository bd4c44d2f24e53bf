"""The options of a subscription."""

import attrs

from kvlog_readers.validation import Duration, check_choice, check_count, check_duration
from kvlog_store.errors import ConfigError
from kvlog_store.records import Order

Pauses = tuple[Duration, Duration]
DEFAULT_BACKOFF = (0.02, 5.0)
_BACKOFF_WITH_LIMIT = (1.0, 60.0)
"""With `max_attempts`, short pauses would make dead letters of a short outage."""


@attrs.frozen
class ReaderOptions:
    concurrency: int
    max_attempts: int | None
    order: Order
    backoff: tuple[float, float]
    retries: bool = True
    """Without it, as in a drain, any failure stops the reader."""

    @classmethod
    def checked(
        cls, concurrency: int, max_attempts: int | None, order: Order, backoff: Pauses | None
    ) -> "ReaderOptions":
        check_count(concurrency, "concurrency", most=2**31)
        if max_attempts is not None:
            check_count(max_attempts, "max_attempts", most=2**31)
        order = check_choice(Order, order, "order")
        if backoff is None:
            backoff = DEFAULT_BACKOFF if max_attempts is None else _BACKOFF_WITH_LIMIT
        if not isinstance(backoff, tuple | list) or len(backoff) != 2:
            raise TypeError("backoff is a pair of the first and the longest pause, such as (1, 60)")
        first = check_duration(backoff[0], "backoff's first pause")
        longest = check_duration(backoff[1], "backoff's longest pause", least=first)
        if longest and not first:
            raise ConfigError("backoff's first pause must be above 0, or doubling leaves it at 0")
        return cls(concurrency, max_attempts, order, (first, longest))

    def __str__(self) -> str:
        given = attrs.asdict(self, filter=attrs.filters.exclude("retries"))
        return ", ".join(f"{name}={value!r}" for name, value in given.items())
