"""The back end that keeps logs in a local folder. `docs/format.md` describes its files."""
