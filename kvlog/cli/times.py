"""Times as people type them. One that could mean two things is refused."""

import datetime
import re

import typer

from kvlog.cli.units import seconds_in

FORMS = "2026-03-01, '2026-03-01 14:30', 2026-03-01T14:30+01:00, 14:30, 15m, 2h, 7d or today"

_CLOCK = r"[0-9]{1,2}:[0-9]{2}"
_DATE = r"([0-9]{4})[-/]([0-9]{1,2})[-/]([0-9]{1,2})|([0-9]{4})([0-9]{2})([0-9]{2})"


def parse_time(typed: str) -> datetime.datetime:
    """An aware time. Without a zone, it is local."""
    try:
        moment = _parse(" ".join(typed.split()))
        return moment.astimezone(datetime.UTC)
    except (ValueError, OverflowError, OSError):
        raise typer.BadParameter(f"{typed!r} is not a time such as {FORMS}") from None


def _parse(typed: str) -> datetime.datetime:
    if re.search(r"[0-9] ?M(?![A-Za-z])", typed):
        raise ValueError("minutes or months")
    text = typed.lower()
    now = datetime.datetime.now(datetime.UTC)
    if text == "now":
        return now
    if text.startswith("@"):
        return datetime.datetime.fromtimestamp(float(text[1:]), datetime.UTC)
    if (back := seconds_in(text.removeprefix("-").removesuffix("ago"))) is not None:
        return now - datetime.timedelta(seconds=back)
    if re.match(_CLOCK, text):
        text = f"today {text}"
    match = re.fullmatch(rf"(today|yesterday|{_DATE})(?:[t ](.+))?", text)
    if match is None:
        raise ValueError("no date")
    word, *numbers, clock = match.groups()
    if word.isalpha():
        date = datetime.date.today() - datetime.timedelta(days=word == "yesterday")
    else:
        date = datetime.date(*map(int, filter(None, numbers)))
    return datetime.datetime.combine(date, _time_of_day(clock or "00:00"))


def _time_of_day(text: str) -> datetime.time:
    text = re.sub(r" ?(z|utc|gmt)$", "+00:00", text)
    text = re.sub(r" (?=[+-])", "", text)
    return datetime.time.fromisoformat(re.sub(r"^(?=[0-9]:)", "0", text))
