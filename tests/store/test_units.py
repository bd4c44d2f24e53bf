import re

import pytest
from hypothesis import given, strategies

from kvlog import ConfigError
from kvlog_store import units


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("7d", 604_800),
        (" 7 Days ", 604_800),
        ("7\u00a0D", 604_800),
        ("1h30m", 5400),
        ("1h 30min", 5400),
        ("1.5h", 5400),
        (".5h", 1800),
        ("15m", 900),
        ("2w", 1_209_600),
        ("100ms", 0.1),
        ("0", 0),
    ],
)
def test_durations(typed, seconds):
    assert units.parse_duration(typed) == seconds


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("500MB", 500_000_000),
        ("500mb", 500_000_000),
        (" 1.5 GB ", 1_500_000_000),
        ("1.1\u00a0kB", 1100),
        ("64MiB", 64 << 20),
        ("2Gi", 2 << 30),
        ("100000", 100_000),
        ("100,000", 100_000),
        ("1_000_000 bytes", 1_000_000),
        ("1 500 MB", 1_500_000_000),
        ("1,000,000kB", 1_000_000_000),
    ],
)
def test_sizes(typed, size):
    assert units.parse_size(typed) == size


@pytest.mark.parametrize(
    ("parse", "typed", "cause"),
    [
        (units.parse_duration, "7", "needs a unit"),
        (units.parse_duration, "1M", "minutes or months"),
        (units.parse_lifetime, "6m", "minutes or months"),
        (units.parse_duration, "3 months", "in days"),
        (units.parse_duration, "1y", "in days"),
        (units.parse_duration, "1,5h", "fraction or thousands"),
        (units.parse_duration, "-7d", "not a duration"),
        (units.parse_duration, "1h30", "not a duration"),
        (units.parse_duration, "", "not a duration"),
        (units.parse_duration, "9" * 5000 + "d", "not a duration"),
        (units.parse_size, "1m", "1MB or 1MiB"),
        (units.parse_size, "1.5 G", "1.5GB or 1.5GiB"),
        (units.parse_size, "1,5GB", "fraction or thousands"),
        (units.parse_size, "1,500MB", "fraction or thousands"),
        (units.parse_size, "100.000", "whole number of bytes"),
        (units.parse_size, "1.000.000", "not a size"),
        (units.parse_size, "1e9", "not a size"),
        (units.parse_size, "7d", "not a size"),
        (units.parse_size, "-1GB", "not a size"),
        (units.parse_count, "1,5", "not a count"),
        (units.parse_count, "-1", "not a count"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_unclear_is_refused_by_name(parse, typed, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        parse(typed)


@given(strategies.integers(0, 4000), strategies.sampled_from([1, 100, 512, 60_000, 3_600_000]))
def test_what_is_shown_can_be_typed_again(count, scale):
    size, seconds = count * scale, count * scale / 1000
    assert units.parse_size(units.show_size(size)) == size
    assert units.parse_lifetime(units.show_duration(seconds)) == seconds
