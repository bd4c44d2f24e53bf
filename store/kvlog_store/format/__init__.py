"""The stored formats. Pure functions, with no I/O."""
