"""Says how this copy of kvlog was built."""

from kvlog_store.format import fragments

COMPILED = not fragments.__file__.endswith((".py", ".pyc"))
"""One module speaks for all, since a build compiles all of them or none."""
