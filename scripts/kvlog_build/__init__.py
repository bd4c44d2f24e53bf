"""Compiles kvlog's hot modules with Cython, for a wheel or a checkout. See CONTRIBUTING.md."""
