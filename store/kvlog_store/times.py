"""Times as people type them. One that could mean two things is refused."""

import datetime
import re
from typing import Literal

from kvlog_store.errors import ConfigError
from kvlog_store.units import quoted, seconds_in

End = Literal["start", "end"]

_FORMS = "2026-03-01, '2026-03-01 14:30', 2026-03-01T14:30+01:00, 14:30, 15m, 2h, 7d or today"
_ENDS: dict[str, End] = {
    **dict.fromkeys(("start", "earliest", "beginning", "oldest", "smallest", "first"), "start"),
    **dict.fromkeys(("end", "latest", "newest", "largest"), "end"),
}
_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_DATE = r"([0-9]{4})[-/]([0-9]{1,2})[-/]([0-9]{1,2})|([0-9]{4})([0-9]{2})([0-9]{2})"
_DATE_AND_HOUR = r"20[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])([01][0-9]|2[0-3])"
_NUMBER = r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?"
# `fromisoformat` takes more, and reads 14.30 as 14:00:00.3, and 14:30-15:00 as a time in a zone.
_SECOND = r"[0-9]{2}(?:[.,][0-9]+)?"
_CLOCK = rf"[0-9]{{1,2}}:[0-9]{{2}}(?::{_SECOND})?|[0-9]{{4}}(?:{_SECOND})?|[0-9]{{2}}(?! ?-)"
_ZONE = r"z|utc|gmt|(?:[+-](?:0[0-9]|1[0-2])|\+1[34])(?::?[0-5][0-9])?"
PLAIN_SECONDS = range(10**9, 10**11)
"""From 2001 on. Less may be a year, a date or an offset, and more is in a smaller unit."""


def end_named(typed: str) -> End | None:
    """Which end of a log this is a word for, here or in Kafka and its tools."""
    return _ENDS.get(typed.strip().lower())


def parse_time(typed: str) -> datetime.datetime:
    """An aware time. Without a zone, it is local."""
    try:
        return _parse(" ".join(typed.split())).astimezone(datetime.UTC)
    except ConfigError:
        raise
    except (ValueError, OverflowError, OSError):
        raise ConfigError(f"{quoted(typed)} is not a time such as {_FORMS}") from None


def parse_coming_time(typed: str) -> datetime.datetime:
    """`parse_time`, in which a duration counts forward from now."""
    text, now = " ".join(typed.split()), datetime.datetime.now(datetime.UTC)
    delay = text.lower().removeprefix("in ").removeprefix("+")
    if not re.fullmatch(_NUMBER, delay) and seconds_in(delay) is not None:
        past = parse_time(text[-len(delay) :])
        return (now := datetime.datetime.now(datetime.UTC)) + (now - past)
    if (moment := parse_time(text)) < now and re.match("[0-9]{1,2}:", text):
        raise ConfigError(f"{quoted(text)} has passed today; write 'tomorrow {text}', or a date")
    return moment


def parse_date_and_time(typed: str) -> datetime.datetime:
    """Naive unless the text has a zone. Raises `ValueError`."""
    match = re.fullmatch(rf"(?:{_DATE})(?:[t ](.+))?", typed.lower())
    if match is None:
        raise ValueError("no date")
    *numbers, clock = match.groups()
    date = datetime.date(*map(int, filter(None, numbers)))
    return datetime.datetime.combine(date, _time_of_day(clock))


def from_seconds(seconds: float) -> datetime.datetime:
    """The time that a bare number stands for."""
    if seconds == 0 or PLAIN_SECONDS.start <= seconds < PLAIN_SECONDS.stop:
        return datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    if seconds > PLAIN_SECONDS.start:
        raise ConfigError(
            "the number is too large for seconds since 1970; "
            "divide milliseconds by 1000, and write a date as in '2026-03-01 14:30'"
        )
    raise _unclear_number(f"{seconds:.15g}")


def _parse(typed: str) -> datetime.datetime:
    if re.search(r"[0-9] ?M(?![A-Za-z])", typed):
        raise ValueError("minutes or months")
    text = typed.lower()
    now = datetime.datetime.now(datetime.UTC)
    if text == "now":
        return now
    if re.fullmatch(f"@{_NUMBER}", text):
        if (seconds := float(text[1:])) < PLAIN_SECONDS.start:
            return datetime.datetime.fromtimestamp(seconds, datetime.UTC)
        return from_seconds(seconds)
    if re.fullmatch(_NUMBER, text) and not re.fullmatch("(19|20)[0-9]{6}", text):
        if re.fullmatch(_DATE_AND_HOUR, text) and int(text) > now.timestamp():
            raise _unclear_number(text)
        return from_seconds(float(text))
    if (back := seconds_in(text.removeprefix("-").removesuffix("ago"))) is not None:
        return now - datetime.timedelta(seconds=back)
    if re.match("[0-9]{1,2}:", text):
        text = f"today {text}"
    if named := re.fullmatch("(yesterday|today|tomorrow)(?: (.+))?", text):
        clock = _time_of_day(named[2])
        date = now.astimezone(clock.tzinfo).date() + datetime.timedelta(_DAYS[named[1]])
        moment = datetime.datetime.combine(date, clock)
    else:
        moment = parse_date_and_time(text)
    # A day starts at one moment, even where the clocks change at midnight.
    if (
        moment.time() != datetime.time()
        and moment.timestamp() != moment.replace(fold=1).timestamp()
    ):
        raise ConfigError(
            f"the clocks change at {quoted(typed)}, so it comes twice or never; "
            "add its zone, as in 2026-10-25T02:30+02:00"
        )
    return moment


def _time_of_day(text: str | None) -> datetime.time:
    if text is None:
        return datetime.time()
    if match := re.fullmatch(f"({_CLOCK}) ?({_ZONE})?", text):
        clock, zone = match.groups("")
        padding = "0" if clock[1] == ":" else ""
        return datetime.time.fromisoformat(padding + clock + ("Z" if zone.isalpha() else zone))
    if re.match(r"[0-9]{1,2}(:[0-9]{2})?[.,][0-9]", text):
        raise ConfigError(
            f"{quoted(text)} could be a time of day or a fraction; use colons, as in 14:30"
        )
    raise ValueError("no time of day")


def _unclear_number(text: str) -> ConfigError:
    return ConfigError(
        f"{text} could be a date, a duration, an offset or seconds since 1970; "
        f"write it as in 2026-03-01, 14:30 or 15m, or as '@{text}' for those seconds"
    )
