"""One run of atheris: `python -m tests.fuzz.runner TARGET [libFuzzer's arguments]`."""

import sys

import atheris

if __name__ == "__main__":
    with atheris.instrument_imports(include=["kvlog", "kvlog_readers", "kvlog_store", "tests"]):
        from tests.fuzz import files, kafka  # noqa: F401 - they and their imports register the targets
        from tests.fuzz.registry import TARGETS

    atheris.Setup([sys.argv[0], *sys.argv[2:]], TARGETS[sys.argv[1]][0])
    atheris.Fuzz()
