"""Writes messages to standard output, one a line."""

import errno
import os
import stat
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from kvlog import Batch, Cursor, Message
from kvlog.cli import pipe, terminal
from kvlog.cli.json_form import NoJsonValueError, record_of

Form = Literal["contents", "json", "json-values"]

_CHUNK_BYTES = 256 * 1024
_CHUNK_MESSAGES = 4096


class Printer:
    """A batch reader. What it has returned from is out of the process.

    With `moves_marker`, the reader of a pipe has taken it too.
    """

    def __init__(self, form: Form, *, moves_marker: bool) -> None:
        self.count = 0
        self.cursor: Cursor | None = None
        """If this is set to where the messages start, each JSON object has the cursor after it."""
        self._form = form
        self._on_terminal = os.isatty(terminal.STDOUT)
        self._to_file = stat.S_ISREG(os.fstat(terminal.STDOUT).st_mode)
        self._deliver = pipe.hand_over if moves_marker and pipe.is_output() else terminal.write
        self._warned = False

    def read_batch(self, messages: Batch[bytes]) -> None:
        if self._form == "contents":
            self._write_contents(messages.contents)
        else:
            self._write_json(messages)

    def read_all(self, messages: Iterable[Message[bytes]]) -> None:
        chunk: list[Message[bytes]] = []
        size = 0
        try:
            for message in messages:
                chunk.append(message)
                size += len(message.content) + _CHUNK_BYTES // _CHUNK_MESSAGES
                if size >= _CHUNK_BYTES:
                    full, chunk, size = chunk, [], 0
                    self._write_messages(full)
        except Exception:  # what came before the damage is still worth having
            self._write_messages(chunk)
            raise
        self._write_messages(chunk)

    def sync(self) -> None:
        """So that a power cut cannot leave a marker past the end of the output file."""
        if self._to_file:
            try:
                os.fsync(terminal.STDOUT)
            except OSError as error:
                raise terminal.OutputFailed(error) from None

    def _write_messages(self, messages: list[Message[bytes]]) -> None:
        if self._form == "contents":
            self._write_contents([message.content for message in messages])
        else:
            self._write_json(messages)

    def _write_contents(self, contents: list[bytes]) -> None:
        if self._on_terminal:
            texts = (content.decode(errors="backslashreplace") for content in contents)
            contents = [terminal.printable(text).encode() for text in texts]
        data = b"\n".join([*contents, b""])
        if not self._warned and data.count(b"\n") != len(contents):
            self._warn("a message spans lines; --json keeps each on one")
        self._deliver(data)
        self.count += len(contents)

    def _write_json(self, messages: Sequence[Message[bytes]]) -> None:
        encoder, as_value = msgspec.json.Encoder(), self._form == "json-values"
        # A frame stores its one key once, so a small batch can be a great deal of JSON.
        lines: list[bytes] = []
        size = 0
        for message in messages:
            if size >= _CHUNK_BYTES:
                terminal.write(b"\n".join([*lines, b""]))
                lines, size = [], 0
            try:
                record = record_of(message, as_value)
            except NoJsonValueError as error:
                terminal.write(b"\n".join([*lines, b""]))
                cause = f"offset {message.offset} of lane {message.lane} {error}; use --json"
                raise terminal.OutputFailed(OSError(errno.EDOM, cause)) from None
            if record.value is None and not (self._warned or record.deleted):
                self._warn(
                    f"offset {message.offset} of lane {message.lane} is not JSON; such a message "
                    "has the value null, and keeps its content or content_base64"
                )
            if self.cursor:
                self.cursor = self.cursor.after(message)
                record.cursor = str(self.cursor)
            line = encoder.encode(record)
            lines.append(terminal.printable_json(line) if self._on_terminal else line)
            size += len(line)
        self._deliver(b"\n".join([*lines, b""]))
        self.count += len(messages)

    def _warn(self, text: str) -> None:
        self._warned = True
        terminal.complain(f"warning: {text}")
