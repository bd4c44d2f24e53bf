"""kvlog beside its rivals. docs/internals/benchmarks.md gives the method."""
