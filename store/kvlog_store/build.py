"""Says how this copy of kvlog was built."""

COMPILED = not __file__.endswith((".py", ".pyc"))
"""This module speaks for all, since a build compiles all of them or none."""
