"""A target is a function of bytes that raises only when it has found a bug."""

TARGETS = {}
"""By name: the function, and another that gives its seeds."""


def target(seeds):
    def register(function):
        TARGETS[function.__name__] = function, seeds
        return function

    return register
