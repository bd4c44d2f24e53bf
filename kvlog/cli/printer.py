"""Writes messages to standard output, one a line."""

import base64
import os
import stat
from collections.abc import Iterable, Sequence

import msgspec

from kvlog import Batch, Message
from kvlog.cli import terminal

_CHUNK_BYTES = 256 * 1024
_CHUNK_MESSAGES = 4096


class Printer:
    """A batch reader. What it has returned from is out of the process."""

    def __init__(self, *, json: bool) -> None:
        self._json = json
        self._on_terminal = os.isatty(terminal.STDOUT)
        self._to_file = stat.S_ISREG(os.fstat(terminal.STDOUT).st_mode)
        self._warned = False

    def read_batch(self, messages: Batch[bytes]) -> None:
        if self._json:
            self._write_json(messages)
        else:
            self._write_contents(messages.contents)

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
        if self._json:
            self._write_json(messages)
        else:
            self._write_contents([message.content for message in messages])

    def _write_contents(self, contents: list[bytes]) -> None:
        if self._on_terminal:
            texts = (content.decode(errors="backslashreplace") for content in contents)
            contents = [terminal.printable(text).encode() for text in texts]
        data = b"\n".join([*contents, b""])
        if not self._warned and data.count(b"\n") != len(contents):
            self._warned = True
            terminal.complain("warning: a message spans lines; --json keeps each on one")
        terminal.write(data)

    def _write_json(self, messages: Sequence[Message[bytes]]) -> None:
        encoder = msgspec.json.Encoder()
        # A frame stores its one key once, so a small batch can be a great deal of JSON.
        lines, size = [], 0
        for message in messages:
            line = encoder.encode(_record(message))
            lines.append(terminal.printable_json(line) if self._on_terminal else line)
            size += len(line)
            if size >= _CHUNK_BYTES:
                terminal.write(b"\n".join([*lines, b""]))
                lines, size = [], 0
        terminal.write(b"\n".join([*lines, b""]))


def _record(message: Message[bytes]) -> dict[str, object]:
    content_field, content = _text_or_base64("content", message.content)
    key_field, key = _text_or_base64("key", message.key)
    return {
        content_field: content,
        key_field: key,
        "headers": message.headers,
        "timestamp": message.timestamp,
        "sender_id": message.sender_id,
        "id": message.id,
        "partition": message.partition,
        "bucket": message.bucket,
        "lane": message.lane,
        "offset": message.offset,
        "event_time": message.event_time,
        "deleted": message.deleted,
        **_raw_headers(message),
    }


def _raw_headers(message: Message[bytes]) -> dict[str, object]:
    """Only where `headers` does not say it all."""
    pairs = message.raw_headers
    if pairs == [(name, value.encode()) for name, value in message.headers.items()]:
        return {}
    listed = [dict([("name", name), _text_or_base64("value", value)]) for name, value in pairs]
    return {"raw_headers": listed}


def _text_or_base64(field: str, value: bytes | None) -> tuple[str, str | None]:
    if value is None:
        return field, None
    try:
        return field, value.decode()
    except UnicodeDecodeError:
        return f"{field}_base64", base64.b64encode(value).decode()
