import json
import os
import pty
import select
import sys

import attrs

from kvlog import LogManager, LogNotFoundError
from tests.support.logs import contents
from tests.support.waiting import wait_for

COMMAND = [sys.executable, "-m", "kvlog"]


@attrs.frozen
class Outcome:
    out: bytes
    err: str

    @property
    def lines(self):
        return self.out.split(b"\n")[:-1]

    @property
    def text(self):
        return self.out.decode()

    @property
    def records(self):
        return [json.loads(line) for line in self.lines]

    @property
    def complaint(self):
        """The one line that a failure prints."""
        [line] = self.err.splitlines()
        assert line.startswith("kvlog: ")
        return line.removeprefix("kvlog: ")


def finish(process, status=0, input=None):
    out, err = process.communicate(input, timeout=60)
    assert process.returncode == status, err
    return Outcome(out or b"", (err or b"").decode())


def stop(process, number, status=None):
    """Its pipes stay as they are until it has ended, so only the signal can end it."""
    process.send_signal(number)
    process.wait(60)
    return finish(process, 128 + number if status is None else status)


def fill(location, messages, name="log", **options):
    with LogManager(location) as manager:
        manager.open_log(name, **options).add_many(messages)


def messages_in(location, name="log"):
    with LogManager(location, read_only=True) as manager:
        try:
            return list(manager.open_log(name, create=False).read())
        except LogNotFoundError:
            return []


def stored(location, name="log"):
    return contents(messages_in(location, name))


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def flip(folder, content):
    """Damage every copy of `content`, and return the file."""
    [path] = [path for path in folder.rglob("*.dq") if content in path.read_bytes()]
    path.write_bytes(path.read_bytes().replace(content, content.swapcase()))
    return path


class Terminal:
    def __init__(self):
        self._screen, self.device = pty.openpty()
        self._shown = b""

    def shown(self):
        while select.select([self._screen], [], [], 0)[0]:
            self._shown += os.read(self._screen, 65536)
        return self._shown

    def type(self, text):
        os.write(self._screen, text)

    def wait_for(self, text):
        wait_for(lambda: text in self.shown())
        return self._shown

    def close(self):
        os.close(self._screen)
        os.close(self.device)
