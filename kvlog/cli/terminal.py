"""All that the commands print passes here, so that no secret or control character gets out."""

import contextlib
import logging
import os
import re
import select
from collections.abc import Iterator
from urllib.parse import unquote

from kvlog_readers.callbacks import ReaderGone
from kvlog_store.diagnostics import RAISED
from kvlog_store.redaction import UNSAFE, masked, secret_settings
from kvlog_store.redaction import printable as printable

STDIN, STDOUT, STDERR = 0, 1, 2
_LONGEST_ANSWER_BYTES = 4096

_UNSAFE = re.compile(UNSAFE)
# Also of a URL whose scheme is mistyped or left out.
_SIGN_IN = re.compile(r"(?:\b[a-z][a-z0-9+]*(?::/+|//)|^(?=[^/]*:[^/]*@))(.*)@", re.I | re.S)

_secrets: list[str] = []


# Neither is an Exception, since a subscription would try the write again for ever.
class OutputClosed(ReaderGone):
    """Nobody reads standard output any more."""


class OutputFailed(BaseException):
    def __init__(self, cause: OSError) -> None:
        super().__init__(f"cannot write the output: {cause.strerror}")


def printable_json(line: bytes) -> bytes:
    """The same value, with what JSON leaves raw escaped too."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line.decode()).encode()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def write(data: bytes) -> None:
    """Unbuffered: once this returns, the data is out of the process."""
    try:
        _write_all(STDOUT, data)
    except BrokenPipeError:
        raise OutputClosed("the output was closed") from None
    except OSError as error:
        raise OutputFailed(error) from None


def check_output_open() -> None:
    poll = select.poll()
    poll.register(STDOUT, 0)
    if any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0)):
        raise OutputClosed("the output was closed")


def say(line: str) -> None:
    write(f"{printable(line)}\n".encode())


def complain(line: str) -> None:
    with contextlib.suppress(OSError):
        _write_all(STDERR, f"kvlog: {printable(without_secrets(line))}\n".encode())


def ask(question: str) -> str:
    """The line that is typed in answer. It is empty at the end of the input."""
    _write_all(STDERR, f"{printable(without_secrets(question))} ".encode())
    answer = os.read(STDIN, _LONGEST_ANSWER_BYTES)
    if not answer.endswith(b"\n"):
        _write_all(STDERR, b"\n")
    return answer.decode(errors="replace").strip()


def without_secrets(text: str) -> str:
    return masked(text, _secrets)


@contextlib.contextmanager
def reporting(arguments: list[str]) -> Iterator[None]:
    """Learn the arguments' secrets, and print what is logged as `complain` does."""
    found = {secret for argument in arguments for secret in _secrets_in(argument) if secret}
    _secrets[:] = sorted(found, key=len, reverse=True)
    handler = _Complaints(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def leave_logging_to_the_user() -> None:
    """For a command that runs a user's code, which may set logging up itself."""
    for handler in logging.root.handlers.copy():
        if isinstance(handler, _Complaints):
            logging.root.removeHandler(handler)


def _secrets_in(argument: str) -> Iterator[str]:
    secrets = secret_settings(argument)
    if match := _SIGN_IN.search(argument):
        token, _, password = match[1].partition(":")
        secrets.append(password if password or argument.startswith("postgres") else token)
    for secret in secrets:
        # A parser that trips over an unescaped character quotes the pieces around it.
        for piece in (secret, *re.split(r"[@/?:,&=]", secret)):
            yield from (piece, unquote(piece), repr(piece)[1:-1])


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


class _Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, RAISED, False):  # the command reports that error itself
            complain(f"warning: {record.getMessage()}")
