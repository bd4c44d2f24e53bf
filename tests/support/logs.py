"""A small vocabulary for tests of the public API."""

from kvlog import ReadMarker


def named(name="m"):
    return ReadMarker.from_identifier_or_start(name)


def numbered(count, start=0):
    return [b"%d" % n for n in range(start, start + count)]


def contents(messages):
    return [message.content for message in messages]


def drained(log, name="m"):
    """The contents that a marker has not had yet."""
    got = []
    log.drain(named(name), got.append)
    return contents(got)
