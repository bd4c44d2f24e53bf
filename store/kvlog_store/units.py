"""Durations, sizes and counts as people type them. One that could mean two things is refused."""

import re

from kvlog_store.errors import ConfigError

_MILLISECONDS = {
    name: milliseconds
    for milliseconds, names in {
        1: "ms millisecond milliseconds",
        1000: "s sec secs second seconds",
        60_000: "m min mins minute minutes",
        3_600_000: "h hr hrs hour hours",
        86_400_000: "d day days",
        604_800_000: "w week weeks",
    }.items()
    for name in names.split()
}
_BYTES = {
    **dict.fromkeys(("", "b", "byte", "bytes"), 1),
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgtp", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgtp", 1)},
    **{f"{prefix}i": 1024**power for power, prefix in enumerate("kmgtp", 1)},
}
_NUMBER = r"(?:[0-9]{1,30}(?:\.[0-9]{1,30})?|\.[0-9]{1,30})"
_SPAN = rf"({_NUMBER}) ?({'|'.join(_MILLISECONDS)})(?![a-z]) ?"
_GROUPED = r"[0-9]{1,3}(?:[, _][0-9]{3}){1,9}"


def seconds_in(text: str) -> float | None:
    """Of lower-case spans such as `1h 30m`. None for any other text."""
    if not re.fullmatch(rf"(?:{_SPAN})+", text):
        return None
    spans = re.findall(_SPAN, text)
    return sum(_times(count, _MILLISECONDS[unit] * 10**6) for count, unit in spans) / 10**9


def parse_duration(typed: str) -> float:
    """In seconds."""
    text = " ".join(typed.split())
    if re.search(r"[0-9] ?M(?![A-Za-z])", text):
        raise _minutes_or_months(typed)
    text = text.lower()
    if (seconds := 0.0 if text == "0" else seconds_in(text)) is not None:
        return seconds
    if re.search(r"[0-9],[0-9]", text):
        raise _comma(typed)
    if re.fullmatch(_NUMBER, text):
        raise ConfigError(f"{quoted(typed)} needs a unit, as in {text}s, {text}h or {text}d")
    if re.fullmatch(rf"{_NUMBER} ?(mos?|months?|y|yrs?|years?)", text):
        raise ConfigError(f"months and years vary in length; give {quoted(typed)} in days, as 90d")
    raise ConfigError(f"{quoted(typed)} is not a duration such as 30s, 15min, 1h30m, 7d or 2w")


def parse_lifetime(typed: str) -> float:
    """A duration after which messages are removed, where minutes for months would lose them."""
    if re.fullmatch(rf"\s*{_NUMBER}\s*m\s*", typed):
        raise _minutes_or_months(typed)
    return parse_duration(typed)


def parse_size(typed: str) -> int:
    """In bytes."""
    match = re.fullmatch(r"([0-9.][0-9.,_ ]{0,80}?) ?([a-z]*)", " ".join(typed.lower().split()))
    number, unit = match.groups() if match else ("", "")
    if unit in ("k", "m", "g", "t", "p"):
        decimal, binary = (f"{number}{unit.upper()}{end}" for end in ("B", "iB"))
        raise ConfigError(f"{quoted(typed)} could mean {decimal} or {binary}; write one of those")
    scale = _BYTES.get(unit)
    # Before a larger unit, a single comma could also be a decimal one.
    if re.fullmatch(_GROUPED, number) and (scale == 1 or number.count(",") != 1):
        number = re.sub("[, _]", "", number)
    if "," in number:
        raise _comma(typed)
    if scale is None or not re.fullmatch(_NUMBER, number):
        raise ConfigError(f"{quoted(typed)} is not a size such as 500MB, 1.5GB or 64MiB")
    if scale == 1 and "." in number:
        raise ConfigError(f"{quoted(typed)} is not a whole number of bytes; add a unit such as MB")
    return _times(number, scale)


def parse_count(typed: str) -> int:
    text = typed.strip()
    digits = re.sub("[, _]", "", text) if re.fullmatch(_GROUPED, text) else text
    if not re.fullmatch("[0-9]{1,18}", digits):
        raise ConfigError(f"{quoted(typed)} is not a count such as 0, 10 or 5000")
    return int(digits)


def show_duration(seconds: float) -> str:
    """Exactly, and in words that `parse_duration` takes."""
    for unit in ("day", "hour", "minute"):
        if seconds and seconds % (scale := _MILLISECONDS[unit] // 1000) == 0:
            return _in_words(seconds / scale, unit)
    return _in_words(seconds, "second")


def show_size(size: int) -> str:
    """Exactly, and in a unit that `parse_size` takes."""
    for unit in ("TB", "TiB", "GB", "GiB", "MB", "MiB", "kB", "KiB"):
        scale = _BYTES[unit.lower()]
        if size >= scale and size * 10 % scale == 0:
            return f"{size / scale:.15g} {unit}"
    return f"{size:,} bytes"


def quoted(typed: str) -> str:
    return repr(typed[:80])


def _times(number: str, scale: int) -> int:
    """Exactly, and rounded down."""
    whole, _, fraction = number.partition(".")
    return int(whole + fraction) * scale // int(10 ** len(fraction))


def _in_words(count: float, unit: str) -> str:
    return f"{count:.15g} {unit}{'' if count == 1 else 's'}"


def _minutes_or_months(typed: str) -> ConfigError:
    return ConfigError(
        f"{quoted(typed)} could mean minutes or months; "
        "write min for minutes, or give days, as in 30d"
    )


def _comma(typed: str) -> ConfigError:
    return ConfigError(
        f"the comma in {quoted(typed)} could mark a fraction or thousands; "
        "write a fraction with a point, and thousands with no mark"
    )
