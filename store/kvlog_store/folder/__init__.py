"""The back end that keeps logs in a local folder. docs/internals/format.md describes its files."""
