"""kvlog beside its rivals. docs/performance.md gives the method."""
