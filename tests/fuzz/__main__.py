"""Fuzzes every decoder with atheris: `make fuzz`, or `make fuzz ARGS='pages --seconds 600'`.

Each target runs twice on one corpus. Uncompiled, atheris sees every branch and grows the corpus.
Compiled with AddressSanitizer, the same inputs and their mutations find bad memory accesses.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.fuzz import files, kafka  # noqa: F401 - they and their imports register the targets
from tests.fuzz.registry import TARGETS

WORK = Path(__file__).parents[2] / ".tools" / "fuzz"
SANITIZED = {
    "KVLOG_COMPILE": "1",
    "KVLOG_BUILD_CACHE": str(WORK / "compiled"),
    "CFLAGS": "-O1 -g1 -fsanitize=address -fno-omit-frame-pointer",
}


def sanitizer():
    """Build kvlog with it, and give the variables under which Python can load that."""
    subprocess.run([sys.executable, "-m", "kvlog_build"], env=os.environ | SANITIZED, check=True)
    compiler = shlex.split(os.environ.get("CC", "cc"))
    libraries = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    if not all(map(os.path.isabs, libraries)):
        sys.exit("make fuzz needs gcc's libasan and libstdc++")
    return SANITIZED | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",  # or small objects would have no guards around them
    }


def fuzz(name, way, variables, seconds):
    corpus = WORK / "corpus" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[name][1]()):
        (corpus / f"seed-{number}").write_bytes(seed)
    command = [sys.executable, "-m", "tests.fuzz.runner", name, str(corpus)]
    command += [f"-max_total_time={seconds}", "-timeout=60", f"-artifact_prefix={WORK}/{name}-"]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        print(done.stdout + done.stderr[-8000:])
    outcome = "FAILED" if done.returncode else done.stderr.splitlines()[-1]
    print(f"{name}, {way}: {outcome}", flush=True)
    return not done.returncode


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=f"of: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=10, help="for each run (%(default)s)")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    ways = {"uncompiled": {"KVLOG_COMPILE": "0"}, "sanitized": sanitizer()}
    passed = [
        fuzz(name, way, variables, options.seconds)
        for name in options.names or TARGETS
        for way, variables in ways.items()
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
