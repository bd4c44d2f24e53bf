"""Durations, sizes and counts as people type them. One that could mean two things is refused."""

import re
from fractions import Fraction

import typer

_SECONDS = {
    name: seconds
    for seconds, names in {
        Fraction(1, 1000): "ms millisecond milliseconds",
        Fraction(1): "s sec secs second seconds",
        Fraction(60): "m min mins minute minutes",
        Fraction(3600): "h hr hrs hour hours",
        Fraction(86_400): "d day days",
        Fraction(604_800): "w week weeks",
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
_SPAN = rf"({_NUMBER}) ?({'|'.join(_SECONDS)})(?![a-z]) ?"
_GROUPED = r"[0-9]{1,3}(?:[, _][0-9]{3}){1,9}"


def seconds_in(text: str) -> float | None:
    """Of lower-case spans such as `1h 30m`. None for any other text."""
    if not re.fullmatch(rf"(?:{_SPAN})+", text):
        return None
    return float(sum(Fraction(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, text)))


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
        raise typer.BadParameter(f"{typed!r} needs a unit, as in {text}s, {text}h or {text}d")
    if re.fullmatch(rf"{_NUMBER} ?(mos?|months?|y|yrs?|years?)", text):
        raise typer.BadParameter(f"months and years vary in length; give {typed!r} in days, as 90d")
    raise typer.BadParameter(f"{typed!r} is not a duration such as 30s, 15min, 1h30m, 7d or 2w")


def parse_lifetime(typed: str) -> float:
    """A duration after which messages are removed, where minutes for months would lose them."""
    if re.fullmatch(rf"\s*{_NUMBER}\s*m\s*", typed):
        raise _minutes_or_months(typed)
    return parse_duration(typed)


def parse_size(typed: str) -> int:
    """In bytes."""
    match = re.fullmatch(r"([0-9.][0-9.,_ ]*?) ?([a-z]*)", " ".join(typed.lower().split()))
    number, unit = match.groups() if match else ("", "")
    if unit in ("k", "m", "g", "t", "p"):
        decimal, binary = (f"{number}{unit.upper()}{end}" for end in ("B", "iB"))
        raise typer.BadParameter(f"{typed!r} could mean {decimal} or {binary}; write one of those")
    scale = _BYTES.get(unit)
    # Before a larger unit, a single comma could also be a decimal one.
    if re.fullmatch(_GROUPED, number) and (scale == 1 or number.count(",") != 1):
        number = re.sub("[, _]", "", number)
    if "," in number:
        raise _comma(typed)
    if scale is None or not re.fullmatch(_NUMBER, number):
        raise typer.BadParameter(f"{typed!r} is not a size such as 500MB, 1.5GB or 64MiB")
    if scale == 1 and "." in number:
        raise typer.BadParameter(f"{typed!r} is not a whole number of bytes; add a unit such as MB")
    return int(Fraction(number) * scale)


def parse_count(typed: str) -> int:
    text = typed.strip()
    digits = re.sub("[, _]", "", text) if re.fullmatch(_GROUPED, text) else text
    if not re.fullmatch("[0-9]{1,18}", digits):
        raise typer.BadParameter(f"{typed!r} is not a count such as 0, 10 or 5000")
    return int(digits)


def show_duration(seconds: float) -> str:
    """Exactly, and in words that `parse_duration` takes."""
    for unit in ("day", "hour", "minute"):
        if seconds and seconds % _SECONDS[unit] == 0:
            return _in_words(seconds / _SECONDS[unit], unit)
    return _in_words(seconds, "second")


def show_size(size: int) -> str:
    """Exactly, and in a unit that `parse_size` takes."""
    for unit in ("TB", "TiB", "GB", "GiB", "MB", "MiB", "kB", "KiB"):
        scale = _BYTES[unit.lower()]
        if size >= scale and size * 10 % scale == 0:
            return f"{size / scale:.15g} {unit}"
    return f"{size:,} bytes"


def _in_words(count: float, unit: str) -> str:
    return f"{count:.15g} {unit}{'' if count == 1 else 's'}"


def _minutes_or_months(typed: str) -> typer.BadParameter:
    return typer.BadParameter(
        f"{typed!r} could mean minutes or months; write min for minutes, or give days, as in 30d"
    )


def _comma(typed: str) -> typer.BadParameter:
    return typer.BadParameter(
        f"the comma in {typed!r} could mark a fraction or thousands; "
        "write a fraction with a point, and thousands with no mark"
    )
