import datetime
import time

import pytest

from kvlog import ConfigError
from kvlog_store.times import parse_time


@pytest.fixture(autouse=True)
def _berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "utc"),
    [
        ("2026-03-01", "2026-02-28T23:00"),
        ("2026-07-01", "2026-06-30T22:00"),
        ("2026/3/1", "2026-02-28T23:00"),
        ("20260301", "2026-02-28T23:00"),
        (" 2026-03-01  9:30 ", "2026-03-01T08:30"),
        ("2026-03-01T14:30:15.25", "2026-03-01T13:30:15.25"),
        ("2026-03-01T14:30Z", "2026-03-01T14:30"),
        ("2026-03-01 14:30 UTC", "2026-03-01T14:30"),
        ("2026-03-01T14:30:00-05:00", "2026-03-01T19:30"),
        ("2026-03-01 14:30:00 +0530", "2026-03-01T09:00"),
        ("20260301T143000Z", "2026-03-01T14:30"),
        ("2026-03-01 14:30:15,250", "2026-03-01T13:30:15.25"),
        ("2026-03-01T14", "2026-03-01T13:00"),
        ("2026-10-25T02:30+01:00", "2026-10-25T01:30"),
        ("@1772375400", "2026-03-01T14:30"),
        ("1772375400", "2026-03-01T14:30"),
        ("1772375400.5", "2026-03-01T14:30:00.5"),
        ("@86400", "1970-01-02T00:00"),
        ("0", "1970-01-01T00:00"),
    ],
)
def test_dates(typed, utc):
    assert parse_time(typed) == datetime.datetime.fromisoformat(f"{utc}Z")


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("now", 0),
        ("30s", 30),
        ("15m", 900),
        ("-15m", 900),
        ("15 Minutes ago", 900),
        ("1h30m", 5400),
        ("1.5H", 5400),
        ("2 days", 172_800),
        ("1w", 604_800),
    ],
)
def test_spans_count_back_from_now(typed, seconds):
    before = datetime.datetime.now(datetime.UTC)
    now = parse_time(typed) + datetime.timedelta(seconds=seconds)
    assert before <= now <= datetime.datetime.now(datetime.UTC)


@pytest.mark.parametrize(
    ("typed", "days", "clock"),
    [("today", 0, "00:00"), ("9:05", 0, "09:05"), ("Yesterday 14:30", 1, "14:30")],
)
def test_days_by_name_are_local(typed, days, clock):
    before = datetime.date.today()
    local = parse_time(typed).astimezone()
    assert local.date() + datetime.timedelta(days) in (before, datetime.date.today())
    assert f"{local:%H:%M}" == clock


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "1M",
        "500us",
        "01/02/2026",
        "2026-03",
        "2026-02-30",
        "2026-03-01+02:00",
        "2026-03-01 2:30 pm",
        "2026-03-01 14:30 EST",
        "2026-03-01 14:30-15:00",
        "2026-03-01 14-05",
        "2026-03-01 14:30+05.30",
        "2026-03-01 14:30+05:75",
        "2026-03-01 14:30:15:25",
        "2026-03-01 14300000",
        "99999999999w",
        "@nan",
        "@1e99",
    ],
)
def test_what_is_unclear_is_refused_with_examples(typed):
    with pytest.raises(ConfigError, match="such as 2026-03-01"):
        parse_time(typed)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("2026-03-01 14.30", "use colons"),
        ("2026-03-01T14,30", "use colons"),
        ("2026-03-01 14:30.5", "use colons"),
        ("yesterday 9.15", "use colons"),
        ("14.30", "could be a date, a duration"),
        ("15", "could be a date, a duration"),
        ("2026", "could be a date, a duration"),
        ("2099030114", "could be a date, a duration"),
        ("202603011430", "write a date as in"),
        ("1772375400000", "divide milliseconds"),
        ("@1772375400000", "divide milliseconds"),
        ("2026-10-25 02:30", "twice or never"),
        ("2026-03-29 02:30", "twice or never"),
    ],
)
def test_what_could_mean_two_things_is_refused_by_name(typed, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_time(typed)
