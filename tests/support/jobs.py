"""A small vocabulary for tests of jobs."""

import collections
import threading

from kvlog import dead_letter_log
from tests.support.waiting import wait_for


class Jobs:
    """A reader that notes what it does. Messages in `held` wait until they are let go."""

    def __init__(self, *held):
        self.started, self.finished, self.running = [], [], []
        self.errors = collections.defaultdict(list)
        """For a content, what its next attempts raise."""
        self._gates = {content: threading.Event() for content in held}

    def read(self, message):
        content = message.content
        self.running.append(content)
        self.started.append(content)
        try:
            if content in self._gates:
                assert self._gates[content].wait(100)
            if self.errors[content]:
                raise self.errors[content].pop(0)
            self.finished.append(content)
        finally:
            self.running.remove(content)

    def let_go(self, *contents):
        for content in contents or self._gates:
            self._gates[content].set()

    def wait_until_finished(self, *contents):
        wait_for(lambda: set(self.finished) >= set(contents))

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.let_go()


def add_keyed(log, *names, **options):
    """Each message's key is the first letter of its content."""
    for name in names:
        log.add(name, name[:1], **options)
    log.flush()


def lanes(log):
    return log.status().markers["m"].lanes


def dead(manager):
    return list(manager.open_log(dead_letter_log("log", "m"), create=False).read())
