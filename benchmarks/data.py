"""The messages, and the checks that they read back."""

import collections
import functools
import itertools
import random


class ReadBackError(Exception):
    """What was read is not what was written."""


@functools.lru_cache(maxsize=4)
def messages(count, size=100, seed=0):
    """Random, so that nobody gains by compression and no two are alike."""
    randbytes = random.Random(seed).randbytes
    return [randbytes(size) for _ in range(count)]


def batched(items, size):
    return [items[at : at + size] for at in range(0, len(items), size)]


def last_of(items):
    """Take every item as cheaply as Python can, and return the last in a list."""
    return list(collections.deque(items, maxlen=1))


def check(read, written):
    """The same messages, in the same order."""
    for index, (got, expected) in enumerate(itertools.zip_longest(read, written)):
        if got != expected:
            problem = "missing" if got is None else "extra" if expected is None else "different"
            raise ReadBackError(f"message {index} is {problem}")


def check_interleaved(read, sequences):
    """The messages of all the sequences, each sequence in its own order."""
    source = {content: index for index, written in enumerate(sequences) for content in written}
    parted = [[] for _ in sequences]
    for content in read:
        if content not in source:
            raise ReadBackError("a message was read that nobody wrote")
        parted[source[content]].append(content)
    for got, written in zip(parted, sequences, strict=True):
        check(got, written)
