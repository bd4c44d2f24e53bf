"""A log record as JSON."""

import datetime
import logging

import msgspec

from kvlog.logging.values import as_text, shown

_STANDARD = frozenset(
    (*vars(logging.LogRecord("", 0, "", 0, "", None, None)), "message", "asctime")
)
_formatter = logging.Formatter()


def encode_record(record: logging.LogRecord) -> bytes:
    """Every record has every field, so that tools see one table."""
    exception = record.exc_text
    if not exception and record.exc_info and record.exc_info[0]:
        exception = _formatter.formatException(record.exc_info)
    time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
    fields = {
        "time": time.isoformat(timespec="microseconds").replace("+00:00", "Z"),
        "level": record.levelname,
        "logger": record.name,
        "message": record.getMessage(),
        "file": record.pathname,
        "line": record.lineno,
        "function": record.funcName,
        "process": record.process,
        "thread": record.threadName,
        "exception": exception,
        "stack": record.stack_info,
    }
    extra = {name: shown(value) for name, value in vars(record).items() if name not in _STANDARD}
    try:
        return _encode({**fields, "extra": extra or None})
    except Exception:  # one value that JSON cannot hold must not cost the whole record
        return _encode({**_one_by_one(fields), "extra": _one_by_one(extra) or None})


def _one_by_one(values: dict[str, object]) -> dict[str, object]:
    return {as_text(name): _json_or_text(value) for name, value in values.items()}


def _json_or_text(value: object) -> object:
    try:
        return msgspec.Raw(_encode(value))
    except Exception:
        return as_text(value)


_encode = msgspec.json.Encoder(enc_hook=as_text).encode
